/* The ops that models are written in: coarse, fused, each with a hand-written gradient. Tensors are [tokens, width].
 * Parameters' gradients always accumulate. Nothing is computed or kept for what is frozen. An op whose parameter
 * is split does its own sums over the tensor-parallel group (split.h), so a model is written as for one process.
 *
 * Each op returns a new tensor and leaves its inputs as they are, unless the model says `consume` (nn/tape/tape.h). */
#pragma once

#include "nn/store/parameters.h"
#include "nn/tape/tape.h"

/* LoRA on one module of a layer; lora.h has the formulas. */
typedef struct {
    parameter *up;        /* [outputs, rank] */
    parameter *magnitude; /* [outputs], under DoRA; else NULL */
    int64_t first_output; /* of a fused layer: the column at which this module's outputs start */
    int64_t first_rank;   /* its first row in the layer's `downs` */
    float scale;
    dropout_site dropout;
} low_rank;

/* What DoRA derives from a layer's weights, for each of its outputs, on the device. */
typedef struct {
    float *squares; /* the sums over the frozen weight's rows, from the first pass on */
    bool has_squares;
    float *inverse_norms, *scales; /* as of the last pass. A module without DoRA keeps a scale of 1 */
    int64_t weights_version;       /* of that pass's tape */
} dora_norms;

/* A module of a frozen, fused layer that trains whole. Its outputs replace the layer's own. */
typedef struct {
    parameter *weight, *bias;
    int64_t first_output;
} trained_module;

enum { MOST_FUSED_MODULES = 4 };

typedef struct {
    parameter *weight; /* [out, in] */
    parameter *bias;   /* or NULL */
    bool transposed;   /* the weight is [in, out], as GPT-2's files have it */
    parameter *downs;  /* [the sum of the ranks, in]: one product serves all modules that see the same x */
    int low_rank_count;
    low_rank low_ranks[MOST_FUSED_MODULES];
    dora_norms *dora; /* or NULL */
    int trained_count;
    trained_module trained[MOST_FUSED_MODULES];
    row_sections sections; /* of its first module's outputs, which tensor parallelism splits one by one */
    bool on_targets;       /* its input has a row for each target, from op_pick_targets */
} linear_layer;

/* Rows that train in the place of some rows of a frozen table. */
typedef struct {
    parameter *rows;      /* [count, width]; NULL if there are none */
    const int32_t *ids;   /* [count], on the device */
    const int32_t *slots; /* [vocabulary], on the device: each id's row here, or -1 */
    int32_t padding_slot; /* or -1 */
} token_rows;

/* The token embedding. To LoRA its table is a transposed linear layer, whose input is one-hot. It has either LoRA or
 * token rows. */
typedef struct {
    linear_layer table;
    token_rows tokens;
    int32_t padding_id;
} embedding_layer;

/* This rank's. */
static inline int64_t linear_outputs(const linear_layer *layer) {
    return layer->transposed ? layer->weight->columns : layer->weight->rows;
}

/* Whether each rank of a tensor-parallel group has some of the layer's inputs, or some of its outputs. */
static inline bool linear_splits_inputs(const linear_layer *layer) {
    return layer->weight->split.axis == (layer->transposed ? SPLIT_ROWS : SPLIT_COLUMNS);
}

static inline bool linear_splits_outputs(const linear_layer *layer) {
    return layer->weight->split.axis == (layer->transposed ? SPLIT_COLUMNS : SPLIT_ROWS);
}

/* LayerNorm if it has a bias or is `centred`, else RMSNorm. */
typedef struct {
    parameter *weight, *bias; /* RMSNorm needs no weight */
    float epsilon;
    bool offset; /* it multiplies by 1 + weight */
    bool centred;
} norm_layer;

/* RoPE's cosines and sines, each table as rope_args has it. Zeroed, there is no RoPE. */
typedef struct {
    const float *table;
    int64_t width;            /* of the start of each head, which turns */
    const float *query_table; /* for the queries, if they are scaled by position; or NULL */
    const float *long_table;  /* for records of more than `short_tokens`; or NULL */
    int64_t short_tokens;
} rope_tables;

/* The row of `padding_id` (-1 for none) gets no gradient from here, as in PyTorch. */
tensor *op_embed(tape *t, const parameter *table, int32_t padding_id);
/* The same, with what an adapter does to the rows. */
tensor *op_embed_adapted(tape *t, const embedding_layer *layer);
/* x + each token's row of the table, counted from `first_row`. */
tensor *op_add_rows(tape *t, tensor *x, const parameter *table, int64_t first_row, const row_index *which);
/* The same from row 0, where the row of `padding_id` (-1 for none) gets no gradient. */
tensor *op_add_embedding(tape *t, tensor *x, const parameter *table, const row_index *which, int32_t padding_id);
/* The rows of the tokens that have a target: [targets, width]. Row by row, ops take such a tensor as any other, if
 * their linear layer or dropout site says `on_targets`. */
tensor *op_pick_targets(tape *t, tensor *x);
/* The way back, with zeros for the other tokens. */
tensor *op_place_targets(tape *t, tensor *x);
/* Each token's row becomes the mean of its record's rows. */
tensor *op_record_mean(tape *t, tensor *x);

/* Element by element, on tensors of one shape. */
tensor *op_add(tape *t, tensor *a, tensor *b);
tensor *op_multiply(tape *t, tensor *a, tensor *b);
tensor *op_scale(tape *t, tensor *x, float factor);
/* x times the one element of a ROLE_BUFFER parameter. */
tensor *op_scale_by(tape *t, tensor *x, const parameter *factor);
/* factor * x + residual. */
tensor *op_scale_add(tape *t, tensor *x, float factor, tensor *residual);
/* dropout(x), and + residual unless that is NULL. */
tensor *op_dropout(tape *t, tensor *x, dropout_site dropout, tensor *residual);
/* An MLP's or a head's nonlinearity. The result of a gated kind is half as wide as x. */
tensor *op_gate(tape *t, tensor *x, gate_kind kind);
/* The same for a gated kind whose inputs are two tensors of one shape. */
tensor *op_gate_apart(tape *t, tensor *x, tensor *up, gate_kind kind);
/* sigmoid(gates) * x + addend, with one gate for each row. */
tensor *op_gate_rows(tape *t, tensor *x, tensor *gates, tensor *addend);

typedef struct {
    tensor *of;
    int64_t first, count;
} column_range;

/* A copy of some columns. */
tensor *op_columns(tape *t, tensor *x, int64_t first, int64_t count);
/* Two ranges side by side, which may be of one tensor and may overlap. */
tensor *op_join_columns(tape *t, column_range left, column_range right);

/* x W^T + bias, and + residual unless that is NULL. */
tensor *op_linear(tape *t, tensor *x, const linear_layer *layer, tensor *residual);
/* The same with dropout before the residual. */
tensor *op_linear_dropout(tape *t, tensor *x, const linear_layer *layer, dropout_site dropout, tensor *residual);

/* Normalises each row; or, if the weight is narrower than x, each run of its width. */
tensor *op_norm(tape *t, tensor *x, const norm_layer *layer);
/* The same, and + residual unless that is NULL. */
tensor *op_norm_add(tape *t, tensor *x, const norm_layer *layer, tensor *residual);

/* The next three take one tensor that holds the queries, the keys and the values. */

/* RMSNorm of the queries, the keys and the values; NULL leaves them as they are. A norm takes each head by itself,
 * unless its weight is as wide as all of them. Such a weight is split with the heads. With `kv_heads` of 0, it takes
 * any tensor of heads. */
tensor *op_head_norm(tape *t, tensor *qkv, const attention_layout *layout, const norm_layer *query_norm,
                     const norm_layer *key_norm, const norm_layer *value_norm);
/* Rotates the queries and keys, by the tables from rope_table, which must outlive the tape. */
tensor *op_rope(tape *t, tensor *qkv, const attention_layout *layout, const rope_tables *rope);
/* `sinks` is NULL, or has a logit for each of the layout's heads, which joins the softmax and carries no value. */
tensor *op_attention(tape *t, tensor *qkv, const attention_layout *layout, const parameter *sinks,
                     dropout_site dropout);
