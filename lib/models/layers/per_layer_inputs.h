/* Per-layer inputs: besides its embedding, each token has a short vector for every layer. It is the sum of a row of a
 * second table and a projection of the embedding. Two blocks before the first layer make all of them, and carry them to
 * the layers. Tensor parallelism splits the table by tokens, and replicates the rest.
 *
 * A tuned prompt has no ids, so its vectors come from the projection alone. */
#pragma once

#include "models/layers/norm.h"

typedef struct {
    int64_t width;      /* of one layer's vector */
    int64_t vocabulary; /* the table's rows */
    int32_t padding_id; /* or -1 */
    gate_kind kind;     /* one with two inputs */
    norm_options norm;
} per_layer_options;

/* A layer's part: norm(projection(activation(gate(x)) * its vector)). */
typedef struct {
    carried_slot inputs;
    int64_t first_column;
    gate_kind kind;
    linear_layer gate, projection;
    norm_layer norm;
} per_layer_branch;

/* Pushes the two blocks, right after the embedding's. Returns where the layers find the vectors. */
carried_slot per_layer_declare_inputs(model *self, const per_layer_options *options);
/* The model keeps pointers into `branch`, which must be zeroed and must not move. */
void per_layer_declare(const scope *in, per_layer_branch *branch, carried_slot inputs, int64_t layer,
                       const per_layer_options *options);
/* x + the branch. */
tensor *per_layer_apply(tape *t, const per_layer_branch *branch, tensor *x);
