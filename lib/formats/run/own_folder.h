/* Replacing and removing the folders of a run, such as a checkpoint or final/, without destroying what gradpipe did not
 * write.
 *
 * Such a folder lists its files, with size and hash, in its index or its stamp, which is written last. Whatever else is
 * found in it, and any file that has changed, is the user's. That moves into the folder that takes this one's place.
 * If there is none, or the name is taken there, it moves to kept/NAME/ beside the draft. A user's README.md replaces
 * the model card. A process may be killed at any point of this: discarding the draft again completes it. */
#pragma once

#include "base/file.h"
#include "base/json.h"

/* The `files` of a stamp, for all that lies in `draft`. Entries that `files` already has are not computed again. */
bool own_folder_list(const char *draft, json_t *files, error *err);
/* The `files` of a folder's index or stamp; NULL if it has none that can be read. */
json_t *own_folder_files(const char *folder);

/* Moves the finished `draft` to `path`, with the permissions of the folder and files that it replaces. A `path` that
 * gradpipe did not write, or that is a link, moves to kept/ whole. */
bool own_folder_publish(const char *draft, const char *path, error *err);
/* Removes `draft`, if it is there. It was to become `path`, or has been that. */
bool own_folder_discard(const char *draft, const char *path, error *err);

/* Moves `path`, which is the user's, to the kept/ beside it. */
bool own_folder_keep(const char *path, error *err);
/* `wanted`; or if that is taken, with .1, .2 and so on added. */
file_path own_folder_free_path(const char *wanted);
/* Moves a file or folder to a free path in `folder`, which it creates. */
bool own_folder_set_aside(const char *path, const char *folder, file_path *moved, error *err);
/* Where this process has moved the user's files out of their place since the last call, so that it can say so. */
text_list own_folder_take_kept(void);
