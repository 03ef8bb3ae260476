/* A tape inside each block, a plain loop between blocks. A *block* is the embedding, one layer, or the head; a *span*
 * runs consecutive ones. Whatever is applied to a model from outside happens in this loop. */
#pragma once

#include "nn/parameters.h"
#include "nn/ragged.h"
#include "nn/tape.h"

/* The first block gets no x, and the last returns none. */
typedef tensor *block_forward(tape *t, const void *weights, tensor *x, const ragged_batch *rows);

typedef struct {
    block_forward *forward;
    void *weights;                    /* owned */
    const parameter_group *groups[2]; /* those that it uses; a tied embedding is one group with two users */
    size_t first_node;                /* on the tape */
} block;

typedef VECTOR(block) span;

/* Told, in a fixed order, when backward has made its last write to a group's gradient. */
typedef struct {
    void (*group_done)(void *context, const parameter_group *group);
    void *context;
} gradient_listener;

void span_forward(span *blocks, tape *t, const ragged_batch *rows);
/* With nothing on the tape it only tells the listener, as a replica without rows must. `listener` may be NULL. */
void span_backward(const span *blocks, tape *t, const gradient_listener *listener);
