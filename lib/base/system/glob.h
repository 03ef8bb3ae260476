/* Globs, matched against relative paths as text, so that they read the same on disk and on the hub.
 *
 * A folder written as two stars is any number of folders, and such a glob matches only files. Any other glob may match
 * a folder, and with it all that is inside. A name that starts with a dot matches only where the glob spells the dot.
 */
#pragma once

typedef enum {
    GLOB_AS_FILE = 1,   /* the path matches if it is a file */
    GLOB_AS_FOLDER = 2, /* the path matches if it is a folder */
    GLOB_INSIDE = 4,    /* a folder above the path matches */
    GLOB_BELOW = 8,     /* something below the path may match */
} glob_relation;

/* The relations that hold, as bits. */
int glob_relate(const char *glob, const char *path);
