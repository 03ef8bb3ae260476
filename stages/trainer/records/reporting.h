/* What a trainer tells the logger. Of all trainers, only the one that `speaks` sends anything. */
#pragma once

#include "records.h"
#include "stages/trainer/trainer.h"

/* Takes over the fields. */
void report(trainer *t, const char *event, json_t *fields);
void report_start(trainer *t);
void report_speed(trainer *t);
/* The statistics of each tensor, and of its gradient, as for inspect_tensors. */
void report_tensors(trainer *t, int64_t step, const float *gradient, double targets);

/* The fields of a `step` record, which is charged with all waits since the last. */
json_t *report_step_fields(trainer *t, step_facts *facts, const json_t *verdict, double start_time);
/* After an evaluation, whose waits and traffic are no step's. */
void report_forget_waits(trainer *t);
