/* The trainer's end of the port `events`. Every trainer makes the same calls, and only the lead trainer sends. */
#pragma once

#include "speed.h"
#include "wire/stage.h"

typedef struct {
    stage *stage;
    bool is_lead;
    double logger_wait,
        checkpointer_wait; /* seconds since the last `step` record, which the next one is charged with */
    speed_meter speed;
    json_t *frozen_figures; /* see inspect.h */
} reporter;

/* Takes over the fields. */
void report(reporter *self, const char *event, json_t *fields);
/* A record that has only a step's number. */
void report_at_step(reporter *self, const char *event, int64_t step);
/* `total` counts the run's skipped updates, with this one. */
void report_skip(reporter *self, int64_t step, const char *reason, int64_t total);
void report_speed(reporter *self, int64_t step);
