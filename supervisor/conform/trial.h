/* The pipelines that `gradpipe conform` runs, through the same commands as a user. Every wait ends at the deadline of
 * the check, and a failure is worded for the stage's author. */
#pragma once

#include "candidate.h"

/* Set the fields up to `is_held`, and zero the rest. Starting it again resumes it. */
typedef struct {
    const char *name;
    const char *command; /* in place of the candidate's; "" for the shipped stage */
    int64_t replicas;    /* 0 for the usual */
    bool may_restart;
    bool is_held; /* in its middle, until trial_release, a stop or a pause */
    file_path folder;
    child supervisor;
} trial;

void trial_start(const candidate *of, trial *self);
/* Waits until a held trial has all but reached its middle, and finds the candidate's process. */
bool trial_reach_middle(const candidate *of, trial *self, pid_t *stage_pid, error *err);
void trial_release(const trial *self);
/* Waits for it to exit with that code. */
bool trial_end(const candidate *of, trial *self, int code, error *err);

/* What the observer saw. Of a step that was trained twice, the second counts. */
typedef struct {
    int64_t step;
    double losses[CONFORM_STEPS + 1]; /* by step; NaN if there was none */
    int beginnings;                   /* how often step 1 was trained */
    bool changes_gradients;
    char weights_hash[128]; /* empty unless it finished */
} trial_result;

trial_result trial_read(const trial *self);
/* The records of a file of JSON lines; none if it is not there. */
json_t *read_records(const char *path);
