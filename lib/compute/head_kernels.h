/* The arguments of the kernels that only a classification head has; part of kernels.h, whose rules hold here. */
#pragma once

typedef enum {
    LOSS_BINARY,  /* softplus(x) - wanted x: the cross-entropy of sigmoid(x) */
    LOSS_SQUARED, /* (x - wanted)^2 */
} value_loss_kind;

/* For a loss in which each logit has a wanted value of its own. The logits are copied out, and whoever reads the copy
 * adds up the loss. With `with_gradient`, each logit is then replaced by `scale` times the slope of its loss; padding
 * columns and filler rows get zeros. */
typedef struct {
    int64_t rows, width, stride;
    value_loss_kind kind;
    const int32_t *tokens; /* [rows]: -1 for a filler, which has no row in `wanted` and `outputs` */
    const float *wanted;   /* [rows, width] */
    activation *logits;
    float *outputs; /* [rows, width] */
    bool with_gradient;
    float scale;
} value_loss_args;

/* The first column that has a row's highest logit. NaN counts as lower than any number. */
typedef struct {
    int64_t rows, width, stride;
    const activation *logits;
    int32_t *out; /* [rows] */
} argmax_args;

/* Each row becomes the mean of its record's rows, which are added in their order. It is its own gradient. */
typedef struct {
    int64_t tokens, records, width;
    const int32_t *offsets; /* [records + 1]; no record is empty */
    const activation *x;
    activation *out; /* may be x */
} record_mean_args;

#define HEAD_KERNELS(K) K(value_loss) K(argmax) K(record_mean)
