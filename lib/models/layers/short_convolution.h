/* LFM2's mixer: a projection to thirds B, C and X, then C * convolution(B * X), then a projection back. Tensor
 * parallelism splits it by channels. */
#pragma once

#include "models/layers/declare.h"
#include "nn/ops/mixers.h"

/* Names are those of the modules in the model's files. */
typedef struct {
    const char *input, *convolution, *output;
    int64_t taps; /* at most MOST_TAPS */
    bool bias;    /* of all three */
} short_convolution_options;

typedef struct {
    linear_layer input, output;
    causal_convolution_layer convolution;
} short_convolution_layer;

/* The model keeps pointers into `layer`, which must be zeroed and must not move. */
void short_convolution_declare(const scope *in, short_convolution_layer *layer,
                               const short_convolution_options *options);
/* The layer's result, and + residual unless that is NULL. */
tensor *short_convolution_apply(tape *t, const short_convolution_layer *layer, tensor *x, tensor *residual);
