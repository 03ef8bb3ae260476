/* Dropout masks are never stored: each bit is a function of the token's key, the place in the model, and the column.
 * A token's key comes from the seed, the step, its row in the whole step and its place in that row, so the masks are
 * the same on every device and under every layout. Changing a formula breaks the exact resume of old runs. */
#pragma once

#include <stdint.h>

#include "base/portable.h"

typedef struct {
    float rate; /* the share that is dropped, below 1; with 0 the rest is not read */
    uint32_t site;
    const uint32_t *token_keys; /* [tokens] */
    /* Under tensor parallelism: where part 0 and column 0 of this process lie in the whole mask. */
    uint32_t first_part, first_column;
} dropout_mask;

/* A macro, so that it also takes a vector. 32-bit products are fast everywhere; the constants are lowbias32's. */
#define DROPOUT_MIX(x) ((x) ^= (x) >> 16, (x) *= 0x7feb352dU, (x) ^= (x) >> 15, (x) *= 0x846ca68bU, (x) ^= (x) >> 16)
#define DROPOUT_STRIDE 0x9e3779b9U

PORTABLE uint32_t dropout_bits(uint32_t key, uint32_t counter) {
    uint32_t bits = key + counter * DROPOUT_STRIDE;
    DROPOUT_MIX(bits);
    return bits;
}

/* The key of one token's mask, or of one of its parts. */
PORTABLE uint32_t dropout_row_key(const dropout_mask *mask, int64_t token, int64_t part) {
    if (!(mask->rate > 0))
        return 0;
    /* A counter steps the key by DROPOUT_STRIDE, so the first column can go into the key. */
    return dropout_bits(dropout_bits(mask->token_keys[token], mask->site), mask->first_part + (uint32_t)part) +
           mask->first_column * DROPOUT_STRIDE;
}

PORTABLE uint32_t dropout_threshold(const dropout_mask *mask) {
    return (uint32_t)(mask->rate * 4294967296.0F);
}

PORTABLE float dropout_gain(const dropout_mask *mask) {
    return 1 / (1 - mask->rate);
}

/* What an element is multiplied by: 0, or 1 / (1 - rate). */
PORTABLE float dropout_factor(const dropout_mask *mask, uint32_t row_key, int64_t column) {
    return dropout_bits(row_key, (uint32_t)column) >= dropout_threshold(mask) ? dropout_gain(mask) : 0;
}
