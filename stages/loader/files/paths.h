/* From one source in a manifest (a file, a folder or a glob, here or on the hub) to the files that it matches. */
#pragma once

#include "base/file.h"

typedef enum { PATTERN_FILE, PATTERN_FOLDER, PATTERN_GLOB } pattern_form;

typedef struct {
    const char *typed;
    pattern_form form;
    char *pattern;     /* as a path on this machine */
    size_t root_bytes; /* of the folders that the user spelled out, with which the pattern and every path start */
    text_list paths;
    text_list hidden; /* files and folders inside a matched folder whose names start with a dot */
} path_matches;

typedef VECTOR(path_matches) source_list;

/* The paths are in a fixed order: folders are read recursively, in byte order. base/system/glob.h has the rules of
 * globs. Finding nothing is an error, and so are a folder that cannot be read and a loop of links. Free the matches
 * even if this fails. */
bool paths_match(const char *typed, path_matches *out, error *err);
/* Files of the hub are only listed until this downloads those that are still in `paths`. */
bool paths_fetch(const path_matches *matches, error *err);
void path_matches_free(path_matches *matches);
