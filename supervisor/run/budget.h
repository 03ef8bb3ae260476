/* The restart policy, free of I/O: how many restarts a run may have without passing its highest step, and how long each
 * one waits. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t most;
    int64_t highest_step;
    int64_t since_progress, total;
} restart_budget;

void budget_see_step(restart_budget *self, int64_t step);
/* False if none is left. A process that `crashed`, rather than was killed, is likely to do so again. */
bool budget_spend(restart_budget *self, bool crashed, double *delay_seconds);
