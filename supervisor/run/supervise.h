/* Takes a pipeline from start to end under one command (run, check, data or eval): relays the stages' facts, holds a
 * resume to its identity, says go, turns signals and `gradpipe ctl` into requests, and restarts what dies. */
#pragma once

#include "supervisor/manifest/pipeline.h"

typedef enum { OUTCOME_FINISHED, OUTCOME_WAS_FINISHED, OUTCOME_STOPPED } outcome_kind;

#define STOPPED_BY_CTL "gradpipe ctl"

typedef struct {
    outcome_kind kind;
    int64_t step;
    const char *stopped_by; /* "a signal" or STOPPED_BY_CTL */
    bool unsaved;           /* a process died before the stop's checkpoint was written */
    json_t *report;         /* the stages' reports, merged */
} outcome;

/* `arguments`, the command's own flags, are passed on to the stages. When it returns, no process is left. */
bool supervise(pipeline *line, const char *command, const json_t *arguments, outcome *out, error *err);
