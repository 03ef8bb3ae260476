/* One step, which is a transaction: nothing that lasts changes before the verdict. Every replica takes it alike, since
 * whatever depends on a clock or a signal is put to the vote, and comes back with the verdict. */
#pragma once

#include "stages/trainer/records/records.h"
#include "stages/trainer/trainer.h"

/* Takes a whole step, and returns the result of its vote. */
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
/* Forward and backward with gradient accumulation, the all-reduce, and the vote. */
void step_reach_verdict(trainer *t, open_step *step);
/* Carries the verdict out, releases the batch, and returns the fields of the step's record. */
json_t *step_commit(trainer *t, open_step *step);

/* Completes a summary that has the tasks' sums: adds the engine's tally, and what remote layers have to report. */
void step_summarize(const trainer *t, const engine_tally *tally, step_summary *own);

step_facts step_first_facts(const trainer *t, int64_t step, int64_t epoch);
/* Returns why the update is to be skipped, or NULL. Reports spikes, and updates the loss scale and failure count. */
const char *step_judge(trainer *t, const open_step *step);
/* Applies the update, unless `skipped` gives a reason not to, which is then recorded. Clears the gradient. */
void step_update(trainer *t, optimizer_step update, const char *skipped, step_facts *facts);

/* What the timers say is due, with the arguments of interval_timer_is_due. Only the lead trainer finds anything. */
step_votes step_find_due(const trainer *t, int64_t before, int64_t step, const fed_batch *batch);
bool step_inspects(const trainer *t, int64_t step, const fed_batch *batch);
