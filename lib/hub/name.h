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

/* Holds a tokenizer's named chat templates, such as tool_use.jinja. */
#define CHAT_TEMPLATES_FOLDER "additional_chat_templates"
/* Whether `name` is that of such a template, which is the only kind of a model's file that lies in a folder. */
bool hub_is_template_file(const char *name);
