/* The ops that models are written in: coarse, fused, each with a hand-written gradient. Tensors are [tokens, width].
 * Parameters' gradients always accumulate. Nothing is computed or kept for what is frozen. An op whose parameter
 * is split does its own sums over the tensor-parallel group (split.h), so a model is written as for one process. */
#pragma once

#include "nn/store/parameters.h"
#include "nn/tape/tape.h"

/* LoRA: some of a layer's outputs gain scale * dropout(x) down^T up^T. */
typedef struct {
    parameter *up;        /* [outputs, rank] */
    int64_t first_output; /* of a fused layer: the column at which this module's outputs start */
    float scale;
    dropout_site dropout;
} low_rank;

enum { MOST_LOW_RANKS = 3 };

typedef struct {
    parameter *weight; /* [out, in] */
    parameter *bias;   /* or NULL */
    bool transposed;   /* the weight is [in, out], as GPT-2's files have it */
    parameter *downs;  /* [low_rank_count * rank, in]: one product serves all modules that see the same x */
    int low_rank_count;
    low_rank low_ranks[MOST_LOW_RANKS];
} linear_layer;

/* Whether each rank of a tensor-parallel group has some of the layer's inputs, or some of its outputs. */
static inline bool linear_splits_inputs(const linear_layer *layer) {
    return layer->weight->split.axis == (layer->transposed ? SPLIT_ROWS : SPLIT_COLUMNS);
}

static inline bool linear_splits_outputs(const linear_layer *layer) {
    return layer->weight->split.axis == (layer->transposed ? SPLIT_COLUMNS : SPLIT_ROWS);
}

/* LayerNorm if it has a bias, else RMSNorm. */
typedef struct {
    parameter *weight, *bias;
    float epsilon;
} norm_layer;

/* The row of `padding_id` (-1 for none) gets no gradient from here, as in PyTorch. */
tensor *op_embed(tape *t, const parameter *table, int32_t padding_id);
/* Adds to each token, in place, its row of the table, counted from `first_row`. */
void op_add_rows(tape *t, tensor *x, const parameter *table, int64_t first_row, const row_index *which);

/* x W^T + bias, and + residual unless that is NULL. */
tensor *op_linear(tape *t, tensor *x, const linear_layer *layer, tensor *residual);
/* The same with dropout before the residual. */
tensor *op_linear_dropout(tape *t, tensor *x, const linear_layer *layer, dropout_site dropout, tensor *residual);
/* In place, and + residual unless that is NULL. */
void op_dropout(tape *t, tensor *x, dropout_site dropout, tensor *residual);

/* The result is read_once. */
tensor *op_norm(tape *t, tensor *x, const norm_layer *layer);

/* silu(gate) * up, from [gate, up]; and GELU's tanh form. The input may have no other use; the result is read_once. */
tensor *op_swiglu(tape *t, tensor *gate_up);
tensor *op_gelu(tape *t, tensor *x);

/* The next three take a tensor of queries, keys and values, which may have no other use. */

/* Normalises each query head and each key head. */
tensor *op_head_norm(tape *t, tensor *qkv, const attention_layout *layout, const norm_layer *query_norm,
                     const norm_layer *key_norm);
/* Rotates the queries and keys in place, by a table from rope_table. */
void op_rope(tape *t, tensor *qkv, const attention_layout *layout, const float *table);
tensor *op_attention(tape *t, tensor *qkv, const attention_layout *layout, dropout_site dropout);

/* The output layer and the softmax of the targets, which leaves their statistics in the tape's rows. It works in
 * chunks, so the full logits never exist; when recording, it also forms its gradients, while each chunk is at hand. */
void op_head(tape *t, tensor *x, const parameter *weight);
