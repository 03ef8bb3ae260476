/* The tape: each op records how to run backward, and the tape replays the records in reverse.
 *
 * A tensor may have any number of readers, or none, and no op changes it. To save memory, a model can promise that an
 * op is a tensor's last reader:
 *
 *     qkv = op_rope(t, consume(qkv), layout, rope);
 *
 * The op may then work in place or release the values, unless a backward pass still needs them. So `consume` never
 * changes a result. Reading the tensor afterwards is a failed check, on every device and whatever is frozen.
 *
 * Every tensor has room for the batch's capacity, whatever it holds, so a step asks the device for the same few sizes
 * each time. A tensor lives until the op that made it has run backward, or until the tape forgets it. */
#pragma once

#include "nn/tape/ragged.h"

typedef struct tape tape;
typedef struct tensor tensor;

/* How to compute a tensor's values again, from inputs that its op saves for backward anyway, or can restore. */
typedef struct {
    void (*run)(tape *t, const tensor *out);
    tensor *x;
    union {
        const void *layer;
        gate_kind kind;
        size_t node; /* see tensor_repeats_record */
    };
    const tensor *second; /* input, which the op saves too; or NULL */
} tensor_recipe;

struct tensor {
    int64_t rows, width;
    activation *data;
    activation *grad; /* NULL until something flows back */
    int64_t bytes;
    int64_t side;         /* of the square image that each row is; else 0 */
    bool needs_grad;      /* something that trains went into it */
    tensor_recipe recipe; /* or zeroed */
    const void *producer; /* the linear layer or the experts whose output it is, or NULL */
    /* The rest is kept by the functions below. */
    int readers;
    bool saved;              /* a backward pass needs the values */
    const char *consumed_at; /* the file and line that promised a last reader; or NULL */
    bool dead;               /* that reader has run */
};

#define TAPE_QUOTE(text) #text
#define TAPE_PLACE(line) __FILE__ ":" TAPE_QUOTE(line)
/* Promises that the next op to read x is the last, and returns x. C may evaluate a call's arguments in any order, so no
 * other argument of the same call may run an op on x. */
#define consume(x) tensor_consume(x, TAPE_PLACE(__LINE__))

static inline tensor *tensor_consume(tensor *x, const char *place) {
    if (!x->consumed_at)
        x->consumed_at = place;
    return x;
}

typedef struct shard_prefetch shard_prefetch;

typedef struct {
    void (*backward)(tape *t, const void *saved);
    const tensor *out; /* backward is skipped if it has no gradient; or NULL */
    size_t first_tensor;
    _Alignas(max_align_t) char saved[128];
} tape_node;

enum { MOST_CARRIED = 4 };

struct tape {
    device *device;
    ragged_batch *rows;   /* what the pass is about */
    bool recording;       /* false in evaluation, which also has no dropout */
    bool masks;           /* dropout applies though nothing is recorded, since backward will run it all again */
    bool repeating;       /* a block runs again for backward, so nothing may be counted twice */
    bool keeps_results;   /* of norms, gates and convolutions, which backward would otherwise make again */
    int64_t chunk_tokens; /* if above 0, the most that an MLP or the head takes at a time: see nn/ops/chunks.h */
    /* The activations' gradients are those of this times the summed loss; parameters' are of the plain sum. */
    float gradient_scale;
    /* If not 0, all passes with this number have the same weights, so what ops derive from those can be kept. */
    int64_t weights_version;
    double flops; /* the matmuls' and attention's */
    /* The ranks that share a split model, which all make the same passes; or NULL. */
    struct process_group *tensor_group;
    shard_prefetch *shard_prefetch; /* brings each block's weights; or NULL */
    const void *skipped_producer;   /* the producer whose result is unused, and so is not computed; or NULL */
    struct block_sums *sums;        /* that blocks add to; or NULL */
    VECTOR(tensor *) consumed;      /* the inputs whose last reader is the op that is running */
    tensor *carried[MOST_CARRIED];  /* from one block to later ones (blocks.h); NULL once released */
    VECTOR(tape_node) nodes;
    VECTOR(tensor *) tensors, spare;
    size_t claimed; /* tensors that belong to a node */
};

void tape_free(tape *t);

/* ---- Writing an op: declare each input, make the result, launch the kernels, and RECORD ---- */

/* Declares an input, which may be NULL, whose values only the forward pass needs. */
#define tape_read(t, x) tape_declare_input(t, x, false, __func__)
/* Declares an input, or the op's own result, whose values backward also needs. */
#define tape_save(t, x) tape_declare_input(t, x, true, __func__)
#define tape_save_if(t, x, condition) tape_declare_input(t, x, condition, __func__)
/* The same for an op whose backward pass calls tape_restore first. An input with a recipe is then saved only where the
 * device has the room: the results of norms and gates are a third of what a layer would save, and cost little. */
#define tape_save_or_remake(t, x, condition) tape_save_if(t, x, (condition) && (!(x)->recipe.run || (t)->keeps_results))
void tape_declare_input(tape *t, tensor *x, bool saves, const char *op);

/* Whether the op that is running may destroy x's values. */
static inline bool tensor_is_expendable(const tensor *x) {
    return x->consumed_at && !x->saved;
}

tensor *tape_tensor(tape *t, int64_t rows, int64_t width);
/* A result of x's shape, for a kernel that can work in place. It takes over x's buffer if x is expendable, so read
 * x->data before the call. */
tensor *tape_tensor_reusing(tape *t, tensor *x);
/* Memory that lives as a tensor does, with `row_bytes` for each token. */
void *tape_scratch(tape *t, int64_t row_bytes);
/* The same, with `bytes` in all. */
void *tape_scratch_bytes(tape *t, int64_t bytes);

/* Ends an op, and releases its expendable inputs. If a gradient is `needed`, it also records `backward` with a copy of
 * `saved`, and marks `out` (which may be NULL) as needing a gradient. The record owns all tensors that were made since
 * the previous record. */
void tape_record(tape *t, bool needed, tensor *out, void (*backward)(tape *, const void *), const void *saved,
                 size_t size);
#define RECORD(t, needed, out, backward, saved) tape_record(t, needed, out, backward, &(saved), sizeof(saved))

/* After RECORD: gives `out` a recipe that works from what the op saved, which `run` gets from recipe_saved. An op that
 * recorded nothing leaves no recipe. */
static inline void tensor_repeats_record(const tape *t, tensor *out, void (*run)(tape *, const tensor *)) {
    if (out->needs_grad)
        out->recipe = (tensor_recipe){.run = run, .node = t->nodes.count - 1};
}

static inline const void *recipe_saved(const tape *t, const tensor *out) {
    return t->nodes.items[out->recipe.node].saved;
}

/* ---- Running ---- */

/* Runs backward until `node_count` nodes are left. */
void tape_unwind(tape *t, size_t node_count);
/* When not recording: releases every tensor but `kept` and the carried ones. NULL ends the pass, and releases all. */
void tape_forget(tape *t, tensor *kept);

typedef struct {
    size_t nodes, tensors, claimed;
} tape_mark;

static inline tape_mark tape_here(const tape *t) {
    return (tape_mark){t->nodes.count, t->tensors.count, t->claimed};
}

/* Drops all records and tensors that were made since `mark`, except the tensor `kept` and the carried ones. */
void tape_rewind(tape *t, tape_mark mark, tensor *kept);

/* ---- Writing an op's backward pass ---- */

/* Makes x's values again by its recipe, unless it still has them. */
void tape_restore(tape *t, tensor *x);
/* x's gradient, to be written. *accumulate says whether it already holds something. */
activation *tape_grad(tape *t, tensor *x, bool *accumulate);
/* Adds `*grad`, a buffer like x's own, to x's gradient. Takes the buffer over, which saves a pass if x has no
 * gradient yet. */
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
    bool on_targets;                   /* the tensor has a row for each target, which gets its token's mask */
} dropout_site;

static inline dropout_mask tape_mask(const tape *t, dropout_site at) {
    return (dropout_mask){t->recording || t->masks ? at.rate : 0, at.site,
                          at.on_targets ? t->rows->target_keys : t->rows->token_keys, at.first_part, at.first_column};
}
