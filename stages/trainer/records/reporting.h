/* What a trainer tells the logger. Of all trainers, only the one that `speaks` sends anything. */
#pragma once

#include "records.h"
#include "stages/trainer/trainer.h"

/* Takes over the fields. */
void report(trainer *t, const char *event, json_t *fields);
/* A record that has only the last step's number. */
void report_at_step(trainer *t, const char *event);
void report_skip(trainer *t, int64_t step, const char *reason);
/* Every replica must call it. Returns whether the update is to be skipped because of a spike. */
bool report_spikes(trainer *t, int64_t step, const data_batch *batch, const step_summary *total);
void report_start(trainer *t);
void report_speed(trainer *t);
/* The statistics of each tensor, and of its gradient, as for inspect_tensors. */
void report_tensors(trainer *t, int64_t step, const float *gradient, double targets);

/* The fields of a `step` record, which is charged with all waits since the last. */
json_t *report_step_fields(trainer *t, step_facts *facts, const step_verdict *verdict, double start_time);
/* After an evaluation, whose waits and traffic are no step's. */
void report_forget_waits(trainer *t);
