/* A batch's targets: the positions at which the model is asked for a label. An objective chooses them, once a batch. */
#pragma once

#include "base/memory.h"

typedef struct {
    int32_t position; /* in its record, of the token whose output predicts the label; no two targets share one */
    int32_t label;
    float weight; /* of its loss in the gradient */
} loss_target;

/* Empty when zeroed. */
typedef struct {
    VECTOR(loss_target) all; /* record after record */
    VECTOR(int64_t) ends;    /* of each record's, among them */
} batch_targets;

/* To the record that is being listed. */
static inline void targets_add(batch_targets *list, int64_t position, int32_t label, float weight) {
    PUSH(&list->all, (loss_target){(int32_t)position, label, weight});
}

static inline void targets_end_record(batch_targets *list) {
    PUSH(&list->ends, (int64_t)list->all.count);
}

/* Where a record's targets start in `all`. This also holds for the record that is being listed. */
static inline int64_t targets_first(const batch_targets *list, int64_t record) {
    return record ? list->ends.items[record - 1] : 0;
}

static inline int64_t targets_count(const batch_targets *list, int64_t record) {
    return list->ends.items[record] - targets_first(list, record);
}

static inline void targets_free(batch_targets *list) {
    free(list->all.items);
    free(list->ends.items);
    *list = (batch_targets){0};
}
