/* How far a run has come and how well it did, from one pass over its metrics.jsonl. */
#pragma once

#include "base/json.h"

enum { RESULTS_LAST_STEPS = 20 };

typedef struct {
    int64_t step, steps;
    double loss;    /* the mean of the last RESULTS_LAST_STEPS steps; NaN without a step, or if one had no loss */
    double seconds; /* without the time between an end and the next start */
    /* `eval` records, or NULL. As for best/, the weights that the run started from are never the best. The test is that
     * of best/ if there is one. */
    json_t *best_valid, *last_valid, *test;
} run_results;

/* A run without records has no results, which is no failure. */
bool run_results_read(const char *folder, run_results *out, error *err);
void run_results_free(run_results *self);
