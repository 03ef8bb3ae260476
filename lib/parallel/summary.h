/* What a replica reports of a step or an evaluation, or the total of all replicas' reports. parallel/summary_json.h has
 * the form in which it travels. */
#pragma once

#include "base/memory.h"
#include "parallel/named_sums.h"

/* The share of one of the data's named tasks. */
typedef struct {
    double loss, targets;
} task_sums;

typedef struct {
    /* Sums over the rows. The loss is not yet divided by the targets. */
    double loss, targets;
    int64_t rows, tokens;
    named_sums named;
    size_t task_count;
    task_sums *tasks;
    VECTOR(int64_t) counts; /* the model's table of them (nn/tape/block_sums.h); or empty */

    /* Sums over the processes. */
    double flops;
    int64_t host_bytes;

    /* Peaks of device memory. The total has the greatest. */
    int64_t forward_bytes, backward_bytes;

    /* The total has each flag that any replica has set. */
    bool inspect;   /* the tensors' statistics are due */
    bool abandoned; /* remote layers did not answer, so the sums and the gradient are void */
    bool timed_out; /* the cause was trainer.remote_wait, and not a request to stop */
} step_summary;

/* All zeros. Without tasks or counts it owns no memory. */
step_summary summary_new(size_t task_count);
void summary_free(step_summary *self);

/* The table grows to have that place. */
void summary_add_count(step_summary *self, size_t place, int64_t count);
/* Both must have the same number of tasks. */
void summary_merge(step_summary *total, const step_summary *more);
/* Zeroes the sums over the rows, for a process whose rows another one counts. */
void summary_drop_rows(step_summary *self);

static inline double summary_mean_loss(const step_summary *self) {
    return self->loss / self->targets;
}
