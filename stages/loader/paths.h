/* From what a manifest says (files, folders, globs) to a list of files. */
#pragma once

#include "base/file.h"

/* Appends paths in a fixed order. Folders are read recursively, in byte order, passing over names that start with a
 * dot. In a glob, a folder written as two stars is any number of folders. Finding nothing is an error,
 * and so is a loop of links. */
bool paths_expand(const text_list *patterns, text_list *paths, error *err);
