/* pipeline_replace in a child process, since a program may take long to describe itself and the run must go on. */
#pragma once

#include "pipeline.h"

/* Over, with nothing to take, when zeroed. */
typedef struct {
    pid_t child;
    int answer; /* an unnamed file */
    const char *stage, *command;
} inquiry;

bool inquiry_begin(inquiry *self, pipeline *line, member *owner, const char *command, error *err);
bool inquiry_is_over(const inquiry *self);
/* Once it is over: the stage as `command` makes it, and in the array `dropped` the keys that it does not have. */
bool inquiry_take(inquiry *self, member *out, json_t *dropped, error *err);
void inquiry_cancel(inquiry *self);
