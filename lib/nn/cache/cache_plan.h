/* What a model's layers keep of a text while it is generated. Each layer adds its part when it is declared.
 *
 * Attention keeps keys and values, in pages of PAGE_TOKENS tokens. Layers with the same window share a *pool*, each of
 * whose pages has a part for every one of them. The other mixers keep a *state* of a fixed size. */
#pragma once

#include "compute/device.h"

enum { MOST_POOLS = 4 };

typedef struct {
    int pool_count;
    struct {
        int64_t window, page_elements; /* of activations */
    } pools[MOST_POOLS];
    int64_t state_floats;
} cache_plan;

/* Where a layer's keys and values lie. */
typedef struct {
    int pool;
    int64_t offset; /* in each page */
} page_part;

static inline page_part cache_plan_add_attention(cache_plan *self, const attention_layout *layout) {
    int pool = 0;
    while (pool < self->pool_count && self->pools[pool].window != layout->window)
        pool++;
    CHECK(pool < MOST_POOLS);
    self->pool_count = MAX(self->pool_count, pool + 1);
    self->pools[pool].window = layout->window;
    self->pools[pool].page_elements += page_elements(layout);
    return (page_part){pool, self->pools[pool].page_elements - page_elements(layout)};
}

/* Returns where the layer's floats start in a state. */
static inline int64_t cache_plan_add_state(cache_plan *self, int64_t floats) {
    const int64_t offset = self->state_floats;
    self->state_floats += round_up(floats, 64);
    return offset;
}
