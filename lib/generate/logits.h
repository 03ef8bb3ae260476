/* The logits of a pass's targets, whole and on the host, with the statistics of their softmax. */
#pragma once

#include "models/model.h"

typedef struct {
    const output_layer *layer;
    device *device;
    device *host;                   /* runs the softmax: `device` itself, if that is a CPU */
    int64_t outputs, most_rows;     /* of the whole vocabulary */
    int64_t ranks, share;           /* that hold pieces of it, and the widest piece */
    float *pieces;                  /* on the device: [ranks, rows * share] */
    float *values;                  /* [rows, outputs] */
    softmax_statistics *statistics; /* [rows] */
    int32_t *no_labels;
} pass_logits;

void pass_logits_init(pass_logits *self, const model *of, const tape *t, int64_t most_rows);
void pass_logits_free(pass_logits *self);

/* Applies the head to the last hidden states. Under tensor parallelism, every rank gets all the logits. */
void pass_logits_compute(pass_logits *self, tape *t, tensor *x);
/* Of the token `id` after target `row`. On a CPU without tensor parallelism it has the bits that the loss has. */
double pass_logits_log_probability(const pass_logits *self, int64_t row, int32_t id);
