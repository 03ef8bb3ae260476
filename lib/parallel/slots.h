/* Rounds of exchange through shared memory. In each, every rank fills a slot of its own and then reads the others'.
 * Each counter and slot has one writer, and a rank that waits sleeps. */
#pragma once

#include "parallel/process_group.h"

enum { SLOT_BYTES = 256 << 10 };

typedef struct {
    process_group_settings settings;
    uint32_t round; /* the next */
    double waited_seconds;
} slots;

int64_t slots_shared_bytes(int size);

/* One collective, cut into pieces of a round each. A piece may be written before the one before it is read. */
typedef struct {
    int64_t count, piece; /* in any unit */
    void (*write)(const void *context, int64_t first, int64_t count, char *slot);
    void (*read)(const void *context, int64_t first, int64_t count, const char *const *slot_of_rank);
    const void *context;
} slot_exchange;

void slots_exchange(slots *self, const slot_exchange *job);
