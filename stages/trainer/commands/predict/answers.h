/* What a classifier's logits say, in each form that `predict` gives. Everywhere, NULL logits are an empty text's. */
#pragma once

#include "base/json.h"
#include "wire/problem.h"

typedef struct {
    const json_t *classes;
    head_problem problem;
    int64_t top; /* how many labels to give; 0 for the likeliest, or of several those that reach `threshold` */
    double threshold;
} answer_rules;

/* Both print to standard output. `file` is an image's name, or NULL. */
void answer_print(const answer_rules *rules, const char *file, const float *logits);
void answer_print_json(const answer_rules *rules, const char *file, const float *logits);

/* New lists: the names of the columns that a record gains, and their values, or null. */
json_t *answer_columns(const answer_rules *rules);
json_t *answer_values(const answer_rules *rules, const float *logits);
