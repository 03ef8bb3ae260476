/* One step, which is a transaction: nothing that lasts changes before the verdict. Every replica takes it alike, since
 * whatever depends on a clock or a signal is put to the vote, and comes back with the verdict. */
#pragma once

#include "stages/trainer/records/records.h"
#include "stages/trainer/trainer.h"

/* The whole of it. Returns what the vote calls for. */
step_votes step_take(trainer *t);

/* ---- Its pieces, for a training loop that puts them together in another way ---- */

typedef struct {
    double start_time;
    fed_batch batch;
    step_facts facts;
    step_verdict verdict; /* the caller frees its total */
} open_step;

/* Waits for the next batch. */
open_step step_open(trainer *t);
/* Forward, backward and the sum over the replicas. */
void step_reach_verdict(trainer *t, open_step *step);
/* Carries the verdict out, releases the batch, and returns the fields of the step's record. */
json_t *step_commit(trainer *t, open_step *step);

/* Completes a summary that has the tasks' sums: adds the engine's tally, and what remote layers have to report. */
void step_summarize(const trainer *t, const engine_tally *tally, step_summary *own);

step_facts step_first_facts(const trainer *t, int64_t step, int64_t epoch);
/* Why the update is not applied; NULL if it is. Reports spikes, and moves the loss scale and the count of failures. */
const char *step_judge(trainer *t, const open_step *step);
/* Numbers and applies the update, or if there is a reason why it is `skipped`, records that. Clears the gradient. */
void step_update(trainer *t, optimizer_step update, const char *skipped, step_facts *facts);

/* This trainer's votes, as for periodic_task_is_due. */
step_votes step_find_due(const trainer *t, int64_t before, int64_t step, const fed_batch *batch);
bool step_inspects(const trainer *t, int64_t step, const fed_batch *batch);
