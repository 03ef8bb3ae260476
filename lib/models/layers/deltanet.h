/* The gated DeltaNet, Qwen3.5's mixer: a projection, a causal convolution of the queries, keys and values, the gated
 * delta rule, a gated norm of each head, and a projection back. Tensor parallelism splits it by key heads. */
#pragma once

#include "models/layers/norm.h"
#include "nn/ops/delta_rule.h"
#include "nn/ops/mixers.h"

typedef struct {
    const char *name;    /* of the module in the model's files, within which the names are Qwen3.5's */
    delta_layout layout; /* of the whole model */
    int64_t taps;        /* at most MOST_TAPS */
    float epsilon;       /* of the norm */
} deltanet_options;

typedef struct {
    linear_layer input; /* gives the queries, keys and values, then the norm's gates, then the rule's a and b */
    causal_convolution_layer convolution;
    delta_rule_layer rule;
    gated_norm_layer norm;
    linear_layer output;
} deltanet_layer;

/* The model keeps pointers into `layer`, which must be zeroed and must not move. */
void deltanet_declare(const scope *in, deltanet_layer *layer, const deltanet_options *options);
/* The layer's result, and + residual unless that is NULL. */
tensor *deltanet_apply(tape *t, const deltanet_layer *layer, tensor *x, tensor *residual);
