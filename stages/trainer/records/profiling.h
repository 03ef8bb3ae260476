/* Which steps are timed kernel by kernel, and what is said of them. A step is timed when trainer.profile_every asks,
 * and after a GPU has taken a slow path, to learn whether that path costs enough to report. */
#pragma once

#include "compute/device.h"
#include "stages/trainer/loop/interval_timer.h"

/* Ready when zeroed. */
typedef struct {
    interval_timer asked;
    bool is_asked;      /* the step under way */
    int slow_paths;     /* that had been taken when the last profile began */
    int64_t steps;      /* that this process has taken */
    int64_t next_steps; /* when slow paths that were cheap so far are timed again */
} profiling;

/* Call it before a step's passes. A second call within the same step does nothing. */
void profiling_begin(profiling *self, device *on, int64_t step, const fed_batch *batch);
/* Call it after the update. Sends the records `profile` and `slow_path`, and a warning with each `slow_path`. */
void profiling_end(profiling *self, device *on, stage *owner, int64_t step);
