/* A model is a list of *blocks*: the embedding, each layer, and the final norm. The tape differentiates within a block,
 * and a plain loop runs between blocks. Whatever is applied to a model from outside happens in this loop. */
#pragma once

#include "nn/store/parameters.h"
#include "nn/tape/host_input.h"

/* The first block gets no x. */
typedef tensor *block_forward(tape *t, const void *weights, tensor *x);

/* Besides its result, a block may *carry* a tensor to later blocks, once in a pass. The tensor outlives recomputation
 * and evaluation's forgetting, and the readers' gradients flow back to it. It never leaves the process, and only a
 * block that is never recomputed may consume it. Slots count from 1 to MOST_CARRIED, so that 0 can mean none. */
typedef int carried_slot;
void blocks_carry(tape *t, carried_slot slot, tensor *x);
tensor *blocks_carried(const tape *t, carried_slot slot);

enum { BLOCK_GROUPS = 3 };

typedef struct {
    block_forward *forward;
    void *weights;                         /* owned */
    parameter_group *groups[BLOCK_GROUPS]; /* those that it uses; a tied embedding is one group with two users */
    /* Tuned rows that are added to each record's first positions before the block runs; or NULL. */
    const parameter *prompt, *deep_prompts;
    int64_t deep_prompt_row; /* this block's first */
    size_t first_node;       /* on the tape */
    bool only_looks_up;      /* so backward reads no weight */
    /* Only its input is kept, and backward runs it again. */
    bool recomputed;
    bool offloads_input; /* which a recomputed block then keeps in `input`; only for whole passes */
    host_input input;
    /* Another process runs it, with its deep prompts. Here its input gets the prompt, and passes through. */
    bool remote;
} block;

typedef VECTOR(block) block_list;

#define EACH_GROUP(group, of)                                                                        \
    for (parameter_group *const *group = (of)->groups; group < (of)->groups + BLOCK_GROUPS; group++) \
        if (*group)

/* Told, in a fixed order, when backward has made its last write to the gradient of a group that trains. */
typedef struct {
    void (*group_done)(void *context, const parameter_group *group);
    void *context;
} gradient_listener;

/* A whole pass. On a batch without targets no op runs: the process only keeps in step with the other replicas, and
 * tells the listener. The listener may be NULL.
 *
 * Forward returns the last hidden states for the head, or NULL without targets. The last block's weights stay at hand,
 * and the ops that follow count as that block's. */
tensor *blocks_forward(block_list *blocks, tape *t);
void blocks_backward(block_list *blocks, tape *t, const gradient_listener *listener);

/* Where a pass goes from one process to another, each runs blocks [first, end) of it. `x` is from blocks_enter, or NULL
 * before the first block. For backward, write the result's tape_grad and unwind the tape. */
tensor *blocks_run(block_list *blocks, tape *t, size_t first, size_t end, tensor *x);
/* A tensor for the caller to fill. Unwinding the tape leaves its gradient in *gradient, a buffer of the tensor's
 * `bytes` that the caller releases. */
tensor *blocks_enter(tape *t, int64_t width, activation **gradient);
/* Tells the listener, which may be NULL, of all groups at once, in blocks_backward's order. */
void blocks_announce(const block_list *blocks, const gradient_listener *listener);
/* Before parameters_place: leaves blocks [first, end) to other processes, with the groups that no other block uses. */
void blocks_give_away(block_list *blocks, size_t first, size_t end);

/* Before parameters_place: gives that home to each frozen table whose rows are only looked up. So a table that the head
 * is tied to stays. */
void blocks_move_tables(const block_list *blocks, table_home home);

/* Once all blocks are listed, before parameters_place: tells each group its first user, whether it is offloaded, and
 * whether it must stay on the device. */
void blocks_settle_groups(const block_list *blocks, const sharding *layout);
