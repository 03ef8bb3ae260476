/* Something that is done between steps every so many steps, epochs or seconds: saving, evaluating, inspecting. */
#pragma once

#include "feed.h"

typedef struct {
    interval every;
    double last_time;
} periodic_task;

/* On the way from step `before` to a later one, whose last batch was this. It may read the clock, so only one trainer
 * asks, and puts the answer to the vote. */
bool periodic_task_is_due(const periodic_task *self, int64_t before, int64_t step, const fed_batch *batch);
/* Its time counts from now. */
void periodic_task_restart(periodic_task *self);
