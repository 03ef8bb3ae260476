/* Files and folders. Errors name the path; failing to read is ERR_INPUT and failing to write ERR_SYSTEM. */
#pragma once

#include <limits.h>

#include "base/text.h"

/* A path held by value. One that is too long is cut to a length that the kernel refuses. */
typedef struct {
    char text[PATH_MAX + 1];
} file_path;

file_path path_format(const char *format, ...) PRINTF_LIKE(1);
file_path path_join(const char *folder, const char *name);
file_path path_folder(const char *path);
const char *path_name(const char *path);

/* Where a path that a user typed leads: `share:PATH` is a shipped file and `~/` the home folder. */
file_path path_expand(const char *typed);
/* gradpipe/NAME in the user's cache; empty if the user has none. */
file_path path_in_cache(const char *name);
/* The folder of the running program. */
file_path path_programs(void);

bool path_exists(const char *path);
/* Whether the name may be in use. That includes a link that leads nowhere, and a name that a failing disk cannot look
 * up. */
bool path_is_taken(const char *path);
bool path_is_folder(const char *path);

/* Refuses a device or a pipe, which may never end or never answer. Any other fault is left to whoever opens the file.
 */
bool file_check_regular(const char *path, error *err);
/* Refuses a file of more than `most_bytes`, without reading it. */
bool file_check_size(const char *path, int64_t most_bytes, error *err);

/* Of at most 1 GiB. */
bool file_read(const char *path, buffer *out, error *err);
/* As file_read, through a text_decoder. */
bool file_read_text(const char *path, buffer *out, error *err);

/* Both set errno and return false on failure; reading past the end is ENODATA. */
bool descriptor_write(int descriptor, const void *bytes, size_t size);
bool descriptor_read_at(int descriptor, void *bytes, size_t size, int64_t offset);

/* Creates a file that is to be renamed to `path`, with the permissions that `path` has. Returns -1 and sets errno on
 * failure. */
int file_open_draft(const char *path, file_path *draft);
/* Replaces `path` in one step. A durable write also survives a power cut. */
bool file_replace(const char *path, const void *bytes, size_t size, bool durable, error *err);

bool folder_make(const char *path, error *err); /* with its parents */
bool folder_sync(const char *path, error *err);
bool folder_list(const char *path, text_list *names, error *err); /* in byte order, without . and .. */
void folder_remove(const char *path);                             /* as rm -rf */

typedef bool link_rule(const char *path, int64_t bytes);
/* Makes the folder `to`, with clones or copies of the files of `from`, and syncs it. A file that `may_link` accepts
 * becomes a hard link where there can be one. `may_link` may be NULL. */
bool folder_copy(const char *from, const char *to, link_rule *may_link, error *err);
