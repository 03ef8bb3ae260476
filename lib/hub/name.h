/* How repositories and their files are named. Whatever passes here is safe as part of a path. */
#pragma once

#include "base/file.h"

#define HUB_SCHEME "hf://"

enum { HUB_COMMIT_DIGITS = 40 };

typedef struct {
    bool is_data;
    char id[200];       /* OWNER/NAME */
    char revision[256]; /* a branch, tag or commit */
} hub_name;

/* [hf://]OWNER/NAME[@REVISION] */
bool hub_name_of_model(const char *typed, hub_name *out, error *err);
/* hf://datasets/OWNER/NAME[@REVISION][/GLOB]. `glob` borrows from `typed`, and may be empty. */
bool hub_name_of_data(const char *typed, hub_name *out, const char **glob, error *err);

/* [datasets/]OWNER/NAME, as the hub's addresses have it. */
file_path hub_name_text(const hub_name *name);

/* Whether `text`, which may be NULL, is that many lower-case hexadecimal digits. */
bool hub_is_hash(const char *text, size_t digits);
/* Whether a relative path stays below its folder, and has no control character. */
bool hub_is_safe_path(const char *path);
/* Whether the glob matches the file or a folder above it. Two stars are any number of folders, and a name that starts
 * with a dot matches only where the glob spells the dot. */
bool hub_glob_matches(const char *glob, const char *path);
