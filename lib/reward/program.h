/* Runs a shell command on some input, to its end or to a deadline. Nothing that it starts outlives the call, or this
 * process. */
#pragma once

#include "reward/reward.h"

typedef struct {
    buffer output;
    buffer errors; /* the end of its standard error */
} program_result;

/* Runs `settings->program`, and fails unless that exits with 0. Free the result's buffers in any case. */
bool program_run(const reward_settings *settings, const buffer *input, program_result *out, error *err);
