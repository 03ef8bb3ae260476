/* Takes a pipeline from start to end under one command (run, check, data or eval): relays the stages' facts, holds a
 * resume to its identity, says go, turns signals into requests, and ends everything on the first failure. */
#pragma once

#include "pipeline.h"

typedef enum { OUTCOME_FINISHED, OUTCOME_WAS_FINISHED, OUTCOME_STOPPED } outcome_kind;

typedef struct {
    outcome_kind kind;
    int64_t step;
    json_t *report; /* the stages' reports, merged */
} outcome;

/* `arguments`, the command's own flags, are passed on to the stages. When it returns, no process is left. */
bool supervise(pipeline *line, const char *command, const json_t *arguments, outcome *out, error *err);
