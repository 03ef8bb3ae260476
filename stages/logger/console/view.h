/* Records as lines for people. */
#pragma once

#include "base/json.h"

/* What earlier records have told. Ready when zeroed. */
typedef struct {
    int64_t steps;
    double last_time, seconds_a_step; /* smoothed, with evaluation and saving in it */
    int64_t timed_steps;
} view;

/* Call it for every record, shown or not. */
void view_follow(view *self, const json_t *record);
/* The same for a `step` record that is already taken apart. */
void view_follow_step(view *self, double time, double step_seconds);
/* A line, and under it a few more for `inspect`, `spike`, `speed` and a classifier's `eval` at the last step, without
 * the last newline. It is safe on a terminal, and no text of the record can start a line. `bar` adds a progress bar to
 * a step's. */
char *view_text(const view *self, const json_t *record, bool bar);
