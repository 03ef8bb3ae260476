/* Writing a large file that the user names, such as an export. It appears whole or not at all, and replaces nothing. */
#pragma once

#include "base/file.h"

typedef struct {
    file_path path, draft;
    int descriptor;
} new_file;

bool new_file_check_vacant(const char *path, error *err);

/* Opens a draft beside `path`, in place of any that a killed writer left. Fails at once if the disk has no room for
 * `bytes`. Close `out` after a failure too. */
bool new_file_open(new_file *out, const char *path, int64_t bytes, error *err);
bool new_file_append(new_file *self, const void *bytes, size_t size, error *err);
/* Syncs the draft and gives it its name. */
bool new_file_publish(new_file *self, error *err);
/* Removes a draft that was not published. */
void new_file_close(new_file *self);
