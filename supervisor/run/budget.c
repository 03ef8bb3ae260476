#include "budget.h"

#include <math.h>

static const double FIRST_DELAY_SECONDS = 0.05, CRASH_DELAY_SECONDS = 0.2, LONGEST_DELAY_SECONDS = 5;

void budget_see_step(restart_budget *self, int64_t step) {
    if (step <= self->highest_step)
        return;
    self->highest_step = step;
    self->since_progress = 0;
}

bool budget_spend(restart_budget *self, bool crashed, double *delay_seconds) {
    if (self->since_progress >= self->most)
        return false;
    const double growing = self->since_progress ? FIRST_DELAY_SECONDS * exp2((double)self->since_progress - 1) : 0;
    *delay_seconds = fmin(fmax(growing, crashed ? CRASH_DELAY_SECONDS : 0), LONGEST_DELAY_SECONDS);
    self->since_progress++;
    self->total++;
    return true;
}
