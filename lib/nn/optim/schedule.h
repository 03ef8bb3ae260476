/* The learning rate, as a pure function of the step. */
#pragma once

#include "base/options.h"

enum { SCHEDULE_CONSTANT, SCHEDULE_LINEAR, SCHEDULE_COSINE, SCHEDULE_WSD };

typedef struct {
    int kind;
    double lr, min_ratio;
    step_amount warmup;
    int64_t decay_steps; /* OPTION_UNSET for the run's last step */
} schedule_settings;

extern const option schedule_options[];

int64_t schedule_warmup_steps(const schedule_settings *settings, int64_t steps);
/* `step` counts from 1; `steps` is the run's length. */
double schedule_rate(const schedule_settings *settings, int64_t step, int64_t steps);
