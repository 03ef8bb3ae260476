/* pipeline_replace in a child process, since a program may take long to describe itself and the run must go on. */
#pragma once

#include "pipeline.h"

/* A zeroed inquiry is over, and has no result. */
typedef struct {
    pid_t child;
    int answer; /* an unnamed file */
    const char *stage, *command;
} inquiry;

bool inquiry_begin(inquiry *self, pipeline *line, pipeline_stage *owner, const char *command, error *err);
bool inquiry_is_over(const inquiry *self);
/* Call it once the inquiry is over. Gives the stage as `command` describes it, and adds to the array `dropped` the
 * manifest's keys that this stage does not have. */
bool inquiry_take(inquiry *self, pipeline_stage *out, json_t *dropped, error *err);
void inquiry_cancel(inquiry *self);
