/* What `gradpipe conform` asks of a stage. docs/stages.md lists the same. */
#pragma once

#include "trial.h"

/* What the checks share, in the order in which they run. Zero all but `stage`. */
typedef struct {
    candidate stage;
    trial_result undisturbed;
    json_t *probe;       /* what the relay saw */
    const char *skipped; /* why the last check does not apply; or NULL */
} check_context;

typedef struct {
    const char *name, *claim;
    bool (*run)(check_context *self, error *err);
    bool is_basis; /* the later ones need it to have passed */
} conform_check;

/* Ends with a zeroed entry. */
extern const conform_check conform_checks[];

#define CONFORM_STAGES "loader, filter, averager, checkpointer, logger or trainer"
bool conform_knows_stage(const char *name);
