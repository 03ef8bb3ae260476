/* What the objectives share whose record has a number for each class, in `label_values`. As in transformers, a record's
 * loss is the mean over its classes. */
#pragma once

#include "objectives/objective.h"

/* A record's one target, which is read where its class would be. */
void choose_values(const data_batch *batch, int64_t record, batch_targets *out);

typedef struct {
    int64_t count;
    const float *wanted, *outputs; /* its labels, and the head's logits */
} record_values;

record_values values_of_record(const head_results *results, int64_t record);

/* With several labels a record: whether it has a class, and whether the model gives that a probability above 0.5. */
static inline bool values_have_class(const record_values *values, int64_t id) {
    return values->wanted[id] >= 0.5F;
}

static inline bool values_predict_class(const record_values *values, int64_t id) {
    return values->outputs[id] > 0;
}
