/* The ops of DeltaNets, short convolutions and gated attention, each of which works on some columns of a layer's one
 * projection. Backward overwrites those columns of the projection's gradient, so no other op may read the same ones. */
#pragma once

#include "nn/ops/ops.h"

/* Under tensor parallelism it has this rank's channels. */
typedef struct {
    parameter *weight; /* [channels, taps] */
    parameter *bias;   /* or NULL */
    bool silu;         /* of the result */
    bool gated;
    int64_t cached_state; /* from cache_plan_add_state: (taps - 1) * channels floats */
} causal_convolution_layer;

/* Convolves each of x's first `channels` columns over a token and the ones before it in its record. A gated layer takes
 * thirds B, C and X, and gives C * convolution(B * X). */
tensor *op_causal_convolution(tape *t, tensor *x, const causal_convolution_layer *layer);

typedef struct {
    parameter *weight; /* [head width], which all heads share */
    float epsilon;
    int64_t first_gate; /* the column */
} gated_norm_layer;

/* RMSNorm of each of x's heads, times SiLU of as many columns of `gates`. */
tensor *op_gated_norm(tape *t, tensor *x, tensor *gates, const gated_norm_layer *layer);

/* In x each query head is followed by its gate. Returns the queries, keys and values, and gives the gates apart. */
tensor *op_split_gates(tape *t, tensor *x, const attention_layout *layout, tensor **gates);

/* For these ops' backward passes: x's gradient, with zeros in the columns that nothing has written. */
static inline activation *tape_grad_by_columns(tape *t, tensor *x) {
    bool exists;
    activation *grad = tape_grad(t, x, &exists);
    if (!exists)
        LAUNCH(t->device, copy_columns, .rows = x->rows, .width = x->width, .stride = x->width, .out = grad);
    return grad;
}
