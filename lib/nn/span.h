/* A tape inside each block, a plain loop between blocks. A *block* is the embedding, one layer, or the head; a *span*
 * runs consecutive ones. Whatever is applied to a model from outside happens in this loop. */
#pragma once

#include "nn/parameters.h"

#include "nn/tape.h"

/* The first block gets no x, and the last returns none. */
typedef tensor *block_forward(tape *t, const void *weights, tensor *x);

enum { BLOCK_GROUPS = 3 };

typedef struct {
    block_forward *forward;
    void *weights;                         /* owned */
    parameter_group *groups[BLOCK_GROUPS]; /* those that it uses; a tied embedding is one group with two users */
    /* Tuned rows that are added to each record's first positions before the block runs; or NULL. */
    const parameter *prompt, *deep_prompts;
    int64_t deep_prompt_row; /* this block's first */
    size_t first_node;       /* on the tape */
} block;

typedef VECTOR(block) span;

/* Told, in a fixed order, when backward has made its last write to the gradient of a group that trains. */
typedef struct {
    void (*group_done)(void *context, const parameter_group *group);
    void *context;
} gradient_listener;

void span_forward(span *blocks, tape *t);
/* With nothing on the tape it only tells the listener, as a replica without rows must. `listener` may be NULL. */
void span_backward(const span *blocks, tape *t, const gradient_listener *listener);
