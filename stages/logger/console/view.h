/* Records as lines for people. */
#pragma once

#include "base/json.h"
#include "base/system/frame.h"

/* What earlier records have told. Ready when zeroed. */
typedef struct {
    int64_t steps;
    int64_t last_step;                /* of a run that finishes early; else 0 */
    json_t *validation;               /* the newest, whose scores are shown if the run then finishes early; or NULL */
    double last_time, seconds_a_step; /* smoothed, with evaluation and saving in it */
    int64_t timed_steps;
    int columns; /* that a table may take; 0 for any number */
} view;

void view_free(view *self);
/* Call it for every record, shown or not. */
void view_follow(view *self, const json_t *record);
/* The same for a `step` record that is already taken apart. */
void view_follow_step(view *self, double time, double step_seconds);
/* A line, and under it a few more for `inspect`, `spike`, `speed`, `sample` and a classifier's `eval` at the last step,
 * without the last newline. It is safe on a terminal, and no text of the record can start a line. */
char *view_text(const view *self, const json_t *record);
/* The same for an `eval`, from after its loss. */
char *view_scores_text(const view *self, const json_t *record);
ink view_ink(const json_t *record);

/* What stands before each line of a sample's prompt, and of its answer. */
#define VIEW_PROMPT_MARGIN "  > "
#define VIEW_ANSWER_MARGIN "  | "
