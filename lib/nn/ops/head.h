/* The head: a model's output layer, applied to its last hidden states at the positions that have a target. */
#pragma once

#include "nn/ops/ops.h"

/* What happens to the product with the weight, in this order. A field left at zero is off. */
typedef struct {
    float divisor;
    float cap; /* a logit becomes cap * tanh(logit / cap) */
} logit_options;

typedef struct {
    const parameter *weight; /* [outputs, width]; a vocabulary's may be split by rows */
    const parameter *bias;   /* or NULL */
    logit_options logits;
    /* An adapter may give a vocabulary's head one of these. */
    const linear_layer *lora; /* with the same weight; or NULL */
    token_rows tokens;
} output_layer;

typedef struct {
    float smoothing; /* the share of each label that is spread evenly over all outputs */
    /* Fills in `label_rank` and, unless the tape records, the rows' `predictions` if they have room for those. Not for
     * a split weight, nor with a cap. */
    bool ranks_labels;
    /* In place of the softmax, each logit has `value_loss` against the rows' `label_values`, and a target's loss is
     * their mean. The logits are left in the rows' `outputs`. The same limits hold. */
    bool fits_values;
    value_loss_kind value_loss;
} head_options;

/* Leaves the softmax statistics of each target in the tape's rows. They give its label's log-probability:
 * label_logit - highest - log(sum). It works in chunks, so the full logits never exist. When recording, it also forms
 * the gradient of minus the sum of the log-probabilities, each times its target's weight, while a chunk is at hand. */
void op_head(tape *t, tensor *x, const output_layer *layer, head_options options);

/* For inference: writes the targets' logits to `out` [targets, outputs], which is device memory. Of a split
 * weight, the outputs are this rank's. */
void op_logits(tape *t, tensor *x, const output_layer *layer, float *out);
