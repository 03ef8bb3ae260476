/* The ops that models are written in: coarse, fused, each with a hand-written gradient. Tensors are [tokens, width].
 * Parameters' gradients always accumulate. */
#pragma once

#include "nn/parameters.h"
#include "nn/ragged.h"
#include "nn/tape.h"

typedef struct {
    parameter *weight; /* [out, in] */
    parameter *bias;   /* or NULL */
} linear_layer;

typedef struct {
    parameter *weight;
    float epsilon;
} norm_layer;

typedef struct {
    int64_t heads, kv_heads, head_width;
    int64_t window; /* 0 for none */
} attention_layout;

/* The row of `padding_id` (-1 for none) gets no gradient from here, as in PyTorch. */
tensor *op_embed(tape *t, const parameter *table, int32_t padding_id, const ragged_batch *rows);

/* x W^T + bias, and + residual unless that is NULL. */
tensor *op_linear(tape *t, tensor *x, const linear_layer *layer, tensor *residual);

tensor *op_rmsnorm(tape *t, tensor *x, const norm_layer *layer);

/* silu(gate) * up, from [gate, up]. The input may have no other use. */
tensor *op_swiglu(tape *t, tensor *gate_up);

/* The next three take a tensor of queries, keys and values, which may have no other use. */

/* Normalises each query head and each key head. */
tensor *op_head_norm(tape *t, tensor *qkv, const attention_layout *layout, const norm_layer *query_norm,
                     const norm_layer *key_norm);
/* Rotates the queries and keys in place, by a table from rope_table. */
void op_rope(tape *t, tensor *qkv, const attention_layout *layout, const float *table, const ragged_batch *rows);
tensor *op_attention(tape *t, tensor *qkv, const attention_layout *layout, const ragged_batch *rows);

/* The output layer and the cross-entropy of the targets, summed into rows->loss. It works in chunks, so the full logits
 * never exist; when recording, it also forms its gradients, while each chunk is at hand. */
void op_head(tape *t, tensor *x, const parameter *weight, const ragged_batch *rows);
