/* From what a manifest says (files, folders, globs) to a list of files, and a hash of what is in them. */
#pragma once

#include "base/file.h"

/* Appends paths in a fixed order. Folders are read recursively, in byte order, passing over names that start with a
 * dot. In a glob, a folder written as two stars is any number of folders. Finding nothing is an error. */
bool sources_expand(const text_list *patterns, text_list *paths, error *err);

/* The hash of a file's bytes. That of a large file is remembered in `memo_folder` under the file's identity, size and
 * times, so that a resume need not read the corpus again. */
bool source_hash(const char *path, const char *memo_folder, uint64_t *hash, error *err);
