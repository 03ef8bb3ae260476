/* Where predictions go: standard output, or a file that gets its name only once it is whole. A process has one. */
#pragma once

#include "base/file.h"

typedef struct {
    const char *name; /* for messages */
    file_path path;   /* empty if it is written in place, as a pipe or a device is */
    int descriptor;
} output_file;

/* `path` is NULL for standard output. Refuses to be the file `input`. Close it even if this fails. */
bool output_file_open(output_file *self, const char *path, const char *input, error *err);
/* Whole lines of UTF-8. */
bool output_file_write(output_file *self, const buffer *text, error *err);
bool output_file_commit(output_file *self, error *err);
/* Removes what was not committed, as do the signals that end a process. */
void output_file_close(output_file *self);
