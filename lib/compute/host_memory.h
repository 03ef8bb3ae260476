/* The CPU's device memory. Blocks are cut from large regions so that they lie on huge pages; only pages that were
 * touched are resident. */
#pragma once

#include "base/memory.h"

typedef struct {
    char *start;
    int64_t bytes;
} extent;

typedef struct {
    VECTOR(extent) regions;
    extent uncut;
} host_memory;

/* Aligned to 64 bytes, and poisoned under AddressSanitizer. */
void *host_memory_cut(host_memory *self, int64_t bytes);
void host_memory_free(host_memory *self);
