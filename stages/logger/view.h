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
/* One line, without its newline, that is safe on a terminal. `bar` adds a progress bar to a step's. */
char *view_line(const view *self, const json_t *record, bool bar);
