/* The figures of a step: as a summary for the verdict, and as records for the logger. */
#pragma once

#include "engine.h"

/* With no votes; the caller adds its own to `sums`. */
json_t *summary_from_tally(const engine_tally *tally);

typedef struct {
    int64_t step, epoch;
    double lr, seconds, optimizer_seconds;
    int64_t optimizer_bytes;
    double loader_wait, averager_wait, checkpointer_wait, logger_wait;
} step_facts;

/* The fields of a `step` record. Counts and peaks are those of all replicas; times are this one's. */
json_t *record_of_step(const step_facts *facts, const engine_tally *own, const json_t *verdict);
/* The fields of an `eval` record. */
json_t *record_of_evaluation(int64_t step, data_split split, const json_t *total);
