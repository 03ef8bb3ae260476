/* The records that draw on many parts of the trainer. They are sent through reporter.h. */
#pragma once

#include "records.h"
#include "stages/trainer/trainer.h"

/* Every replica must call it. Returns whether the update is to be skipped because of a spike. */
bool report_spikes(trainer *t, int64_t step, const data_batch *batch, const step_summary *total);
void report_start(trainer *t);
/* The statistics of each tensor, and of its gradient, as for inspect_tensors. */
void report_tensors(trainer *t, int64_t step, const float *gradient, double targets);

/* The fields of a `step` record, which is charged with all waits since the last. */
json_t *report_step_fields(trainer *t, step_facts *facts, const step_verdict *verdict, double start_time);
/* Call it after an evaluation, so that its waits and traffic are not charged to the next step. */
void report_forget_waits(trainer *t);
