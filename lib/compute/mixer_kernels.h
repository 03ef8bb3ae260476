/* The arguments of the kernels around a DeltaNet and of a short convolution; part of kernels.h, whose rules hold here.
 * Both layers work on columns of one wide projection, so these kernels read and write such columns in place. */
#pragma once

enum { MOST_TAPS = 8 };

/* Each channel is convolved by itself, over a row and those before it in its record:
 *
 *     out[r] = out_gate[r] f(bias + the sum over k of weight[taps - 1 - k] in_gate[r - k] x[r - k])
 *
 * where k runs up to taps - 1 and up to positions[r]. So if the first row is not its record's first, the rows before
 * x's first are read too. */
typedef struct {
    int64_t rows, channels, taps;
    int64_t stride; /* of x and the gates, and of their gradients */
    const int32_t *positions;
    const activation *x;
    const activation *in_gate, *out_gate; /* each may be NULL */
    const void *weight;                   /* [channels, taps] */
    dtype weight_type;                    /* any float type */
    const float *bias;                    /* or NULL */
    bool silu;                            /* f; else f is the identity */
} causal_convolution;

typedef struct {
    causal_convolution of;
    activation *out; /* [rows, channels] */
} causal_convolve_args;

/* For whole records. */
typedef struct {
    causal_convolution of;
    const activation *out_grad;
    activation *x_grad, *in_gate_grad, *out_gate_grad; /* overwritten; NULL where there is no such gate */
    float factor;
    float *weight_grad, *bias_grad; /* each added to; or NULL */
} causal_convolve_grad_args;

/* out = weight * x / rms(x) * silu(gates), with each head normalised by itself. */
typedef struct {
    int64_t rows, heads, width;
    int64_t gate_stride; /* of the gates and of their gradient */
    const activation *x; /* [rows, heads * width] */
    const activation *gates;
    const float *weight; /* [width] */
    float *inverse_rms;  /* [rows, heads]: written forward, and kept for the gradient */
} gated_heads;

typedef struct {
    gated_heads of;
    float epsilon;
    activation *out;
} gated_norm_args;

typedef struct {
    gated_heads of;
    activation *grad;       /* the result's, which is replaced by x's */
    activation *gates_grad; /* overwritten */
    float factor;
    float *weight_grad; /* added to; or NULL */
    float *workspace;   /* [SUM_PARTS, width] */
} gated_norm_grad_args;

#define MIXER_KERNELS(K) K(causal_convolve) K(causal_convolve_grad) K(gated_norm) K(gated_norm_grad)
