/* The tape: ops record how to run backward, and it replays them in reverse.
 *
 * Every tensor has room for `capacity` rows whatever it holds, so a step asks the device for the same few sizes each
 * time. A tensor lives until the op that made it has run backward, or until the tape forgets it. */
#pragma once

#include "nn/tape/ragged.h"

typedef struct tape tape;
typedef struct tensor tensor;

/* How to compute a tensor's data again, from what its own op keeps for backward anyway. */
typedef struct {
    void (*run)(tape *t, const tensor *out);
    const tensor *x;
    const void *layer;
} tensor_recipe;

struct tensor {
    int64_t rows, width;
    activation *data;
    activation *grad; /* NULL until something flows back */
    int64_t bytes;
    int64_t side;         /* of the square image that each row is; else 0 */
    bool needs_grad;      /* something that trains went into it */
    bool read_once;       /* only the next op reads the data, and may release it */
    tensor_recipe recipe; /* or zeroed */
    const void *maker;    /* the linear layer whose output it is, or NULL */
};

typedef struct shard_prefetch shard_prefetch;

typedef struct {
    void (*backward)(tape *t, const void *saved);
    size_t first_tensor;
    _Alignas(max_align_t) char saved[128];
} tape_node;

struct tape {
    device *device;
    ragged_batch *rows;    /* what the pass is about */
    bool recording;        /* false in evaluation, which also has no dropout */
    bool masks;            /* dropout applies though nothing is recorded, since backward will run it all again */
    bool repeating;        /* a block runs again for backward, so nothing may be counted twice */
    bool keeps_results;    /* of norms and gates, which backward would otherwise make again */
    float label_smoothing; /* for op_classify */
    /* The activations' gradients are those of this times the summed loss; parameters' are of the plain sum. */
    float gradient_scale;
    double flops; /* the matmuls' and attention's */
    struct process_group
        *tensor_group;              /* the ranks that share a split model, or NULL; all of them make the same passes */
    shard_prefetch *shard_prefetch; /* brings each block's weights; or NULL */
    const void *unread;             /* a maker whose output nothing will read, and which need not compute it; or NULL */
    VECTOR(tape_node) nodes;
    VECTOR(tensor *) tensors, spare;
    size_t claimed; /* tensors that belong to a node */
};

void tape_free(tape *t);

tensor *tape_tensor(tape *t, int64_t rows, int64_t width);
/* Memory that lives as a tensor does, with `row_bytes` for each token. */
void *tape_scratch(tape *t, int64_t row_bytes);
/* The same, with `bytes` in all. */
void *tape_scratch_bytes(tape *t, int64_t bytes);

/* Ends an op, and marks `out` (which may be NULL) as needing a gradient. It records nothing unless a gradient is
 * `needed`. `saved` is copied; the tensors made since the last record are this one's. */
void tape_record(tape *t, bool needed, tensor *out, void (*backward)(tape *, const void *), const void *saved,
                 size_t size);
#define RECORD(t, needed, out, backward, saved) tape_record(t, needed, out, backward, &(saved), sizeof(saved))

/* Runs backward until `node_count` nodes are left. */
void tape_unwind(tape *t, size_t node_count);
/* When not recording: releases every tensor but `kept`, which may be NULL. */
void tape_forget(tape *t, tensor *kept);

typedef struct {
    size_t nodes, tensors, claimed;
} tape_mark;

static inline tape_mark tape_here(const tape *t) {
    return (tape_mark){t->nodes.count, t->tensors.count, t->claimed};
}

/* Drops all that was recorded and made since `mark`, except `kept`, which is among it. */
void tape_rewind(tape *t, tape_mark mark, tensor *kept);

/* x's gradient, to be written. *accumulate says whether it already holds something. */
activation *tape_grad(tape *t, tensor *x, bool *accumulate);
/* Adds `*grad`, a buffer like x's own, to x's gradient. Takes the buffer over, which saves a pass if x has none yet. */
void tape_give_grad(tape *t, tensor *x, activation **grad);

/* What a kernel multiplies by when it adds to a parameter's gradient. */
static inline float tape_unscale(const tape *t) {
    return 1 / t->gradient_scale;
}

/* A place in the model where dropout applies. */
typedef struct {
    float rate;
    uint32_t site;
    uint32_t first_part, first_column; /* as in dropout_mask */
} dropout_site;

static inline dropout_mask tape_mask(const tape *t, dropout_site at) {
    return (dropout_mask){t->recording || t->masks ? at.rate : 0, at.site, t->rows->token_keys, at.first_part,
                          at.first_column};
}
