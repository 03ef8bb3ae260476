/* What the objectives share whose loss is the cross-entropy of their targets. */
#pragma once

#include "objectives/objective.h"

typedef struct {
    double label_smoothing;
} cross_entropy_settings;

extern const option cross_entropy_options[];
extern cross_entropy_settings cross_entropy_values;

/* The head with the smoothing that was asked for. An evaluation has none, so its loss gives a true perplexity. */
void cross_entropy_forward(tape *t, tensor *hidden, const output_layer *output);
/* The same, and it ranks each label among the outputs. */
void cross_entropy_forward_ranked(tape *t, tensor *hidden, const output_layer *output);

/* The sum of the log-probabilities of a record's labels, without the targets' weights. */
double record_log_probability(const head_results *results, int64_t record);
/* A loss that is the mean over all targets of a step. */
record_loss cross_entropy_score(const head_results *results, int64_t record, named_sums *sums);

/* ---- For a record that has one class, in `label` ---- */

/* It is read at the record's last token. */
void choose_class(const data_batch *batch, int64_t record, batch_targets *out);
/* Whether it is among the `count` likeliest, after cross_entropy_forward_ranked. */
bool class_is_in_top(const head_results *results, int64_t record, int32_t count);
