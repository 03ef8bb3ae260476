/* A micro-batch on the device: the tokens of its records end to end, with no padding, and the positions that have a
 * target. Records cannot see each other, and each counts its positions from 0. */
#pragma once

#include "compute/device.h"

typedef struct {
    int64_t token_capacity, record_capacity; /* the most tokens in all, and in one record */
    int64_t tokens, records, targets, longest_record;
    int32_t *ids, *positions; /* [tokens] */
    int32_t *offsets;         /* [records + 1] */
    int32_t *target_rows;     /* [targets]: the token whose output predicts the label */
    int32_t *target_labels;   /* [targets] */
    double *loss;             /* the head adds the targets' losses here */
    float *logits;            /* if set, the head leaves [targets, vocabulary] here instead */
    int32_t *staging;
} ragged_batch;

void ragged_init(ragged_batch *rows, device *on, int64_t token_capacity, int64_t record_capacity);
void ragged_free(ragged_batch *rows);

/* Takes the records between offsets[0] and offsets[records] of the host arrays. Labels are unshifted, and negative
 * where there is no target; a record's first token is never one. */
void ragged_load(ragged_batch *rows, device *on, const int32_t *ids, const int32_t *labels, const int32_t *offsets,
                 int64_t records);
/* One record, whose only target is whatever follows it. */
void ragged_load_prompt(ragged_batch *rows, device *on, const int32_t *ids, int64_t count);

/* How many (query, key) pairs causal attention has to score; a `window` of 0 is none. */
int64_t ragged_visible_pairs(const ragged_batch *rows, int64_t window);
