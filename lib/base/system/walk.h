/* A walk over a tree of folders: depth first, each folder in byte order, following links. It starts with the root
 * itself, and goes only into the folders that the caller enters. A file is looked at only when the caller asks, since
 * that is slow on a network file system. */
#pragma once

#include "base/error.h"

typedef struct folder_walk folder_walk;

typedef enum { WALK_FILE, WALK_FOLDER, WALK_SPECIAL, WALK_UNREACHABLE } walk_kind;

folder_walk *walk_new(const char *root);
void walk_free(folder_walk *walk);

/* The next path, which starts with the root and is valid until the next call; NULL after the last. */
const char *walk_next(folder_walk *walk);
/* Of the current path. WALK_UNREACHABLE, as for a link that leads nowhere, sets errno. */
walk_kind walk_look(folder_walk *walk);
/* After WALK_FOLDER. A folder that cannot be read to its end is an error, and so is a loop of links. */
bool walk_enter(folder_walk *walk, error *err);
