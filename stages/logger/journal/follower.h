/* Reads metrics.jsonl line by line while it grows. It takes no lock, so no reader can slow the run. */
#pragma once

#include "base/file.h"

typedef struct {
    file_path path;
    int descriptor; /* -1 until the file exists */
    int failure;    /* an errno, or 0 */
    int64_t offset; /* of the next line */
    buffer piece;
    size_t used; /* of the piece */
} follower;

follower follower_new(const char *run_folder);
void follower_free(follower *self);

/* The next line with its newline, borrowed until the next call; NULL if no whole line is there yet. */
const char *follower_next(follower *self, size_t *size);
void follower_rewind(follower *self);
/* How much of the file has been read, from 0 to 1. */
double follower_progress(const follower *self);

/* Whether the file has been replaced, as by a rollback. It can still be read to its end. */
bool follower_is_stale(const follower *self);
/* Fails if the file exists but could not be read. */
bool follower_check(const follower *self, error *err);
