/* From what a manifest says (files, folders, globs) to a list of files, and a hash of what is in them. */
#pragma once

#include "base/file.h"
#include "wire/stage.h"

/* Appends paths in a fixed order. Folders are read recursively, in byte order, passing over names that start with a
 * dot. In a glob, a folder written as two stars is any number of folders. Finding nothing is an error. */
bool sources_expand(const text_list *patterns, text_list *paths, error *err);

/* A hash of a file's device, inode, size and times. */
uint64_t source_identity(const char *path);

/* The same over several files. It is not sound if one is absent, or so new that a write could leave its times alone. */
typedef struct {
    uint64_t identity;
    int64_t bytes;
    bool is_sound;
} source_stamp;

source_stamp sources_stamp(char *const *paths, size_t count);

/* The hash of each file's bytes. Those of a large file, and of a large list, are remembered in `memo_folder` under the
 * files' identities, sizes and times, so that a resume or restart need not read the corpus again. */
bool sources_hash(char *const *paths, size_t count, const char *memo_folder, stage *told, uint64_t *hashes, error *err);
