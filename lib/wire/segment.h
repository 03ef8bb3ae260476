/* Shared memory that cannot leak: a segment has no name, only descriptors handed down by the supervisor, and goes with
 * the last process that holds one. Each has one writer; its peers map it read-only. */
#pragma once

#include "base/memory.h"

typedef struct {
    int descriptor; /* -1 if there is none */
    char *base;
    int64_t bytes;
} segment;

/* For the supervisor: a new, empty segment. */
bool segment_create(int *descriptor, error *err);

/* For the writer. Sizing takes no memory, and never shrinks it; a range must be reserved before it is touched, so that
 * a shortage is an error here and never a SIGBUS later. */
bool segment_size(segment *own, int64_t bytes, error *err);
bool segment_reserve(segment *own, int64_t offset, int64_t bytes, error *err);
void segment_discard(segment *own, int64_t offset, int64_t bytes);

/* For a reader: a range that the writer announced, or NULL if it lies outside. Views stay valid. */
const void *segment_view(segment *peer, int64_t offset, int64_t bytes);
