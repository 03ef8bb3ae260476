/* The fields of the `step` and `eval` records. */
#pragma once

#include "parallel/verdict.h"
#include "stages/trainer/loop/engine.h"

/* What a step's record says beside the verdict. */
typedef struct {
    int64_t step, epoch;
    double lr, seconds;
    double loss_scale, peak_flops; /* 0 where there is none */
    int64_t row_tokens;            /* the most */
    const metric *metrics;         /* or NULL */
    bool of_images, classifies, counts_kernel_calls;
    engine_tally own;
    double loader_wait, averager_wait, checkpointer_wait, logger_wait;
    double trainers_wait; /* negative if they exchange nothing among themselves */
} step_facts;

/* The fields of a `step` record. Counts and peaks are those of all replicas; times are this one's. Both take over
 * `task_losses`, which may be NULL. */
json_t *record_of_step(const step_facts *facts, const step_verdict *verdict, json_t *task_losses);
/* The fields of an `eval` record. For a classifier, records/scores.h adds more. */
json_t *record_of_evaluation(int64_t step, data_split split, const step_summary *total, bool classifies,
                             const metric *metrics, json_t *task_losses);
