/* Runs a part of a layer on a few tokens at a time, so that its wide tensors never exist for a whole long pass.
 *
 * The part must treat each row by itself, as an MLP does. Only its inputs are kept. Backward runs it again chunk by
 * chunk, without its last product, so a parameter's gradient is summed in another order than without chunks. Dropout
 * masks are the same. */
#pragma once

#include "nn/tape/tape.h"

typedef struct {
    /* Returns a tensor of x's shape: its result, and + residual unless that is NULL. It consumes no argument. */
    tensor *(*forward)(tape *t, const void *weights, tensor *x, tensor *second, tensor *residual);
    const void *weights;
    const void *producer; /* of the result */
    bool on_targets;      /* the tensors have a row for each target */
} rowwise_part;

/* It goes by the capacity, so that all passes take the same memory. */
static inline bool tape_takes_chunks(const tape *t) {
    return t->chunk_tokens > 0 && t->chunk_tokens < t->rows->capacity.tokens;
}

/* For a tape that takes chunks. `second` and `residual` may be NULL. */
tensor *op_in_chunks(tape *t, rowwise_part part, tensor *x, tensor *second, tensor *residual);
