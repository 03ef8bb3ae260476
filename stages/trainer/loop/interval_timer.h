/* Says when something is due that happens every so many steps, epochs or seconds: saving, evaluating, inspecting. */
#pragma once

#include "feed.h"

typedef struct {
    interval every;
    double last_time;
} interval_timer;

/* Whether an interval ended after step `before` and up to `step`, whose last batch is `batch`. It may read the clock,
 * so only one trainer asks, and puts the answer to the vote. */
bool interval_timer_is_due(const interval_timer *self, int64_t before, int64_t step, const fed_batch *batch);
/* An interval in seconds counts from now. */
void interval_timer_restart(interval_timer *self);
