/* The pipelines that `gradpipe conform` runs, through the same commands as a user. Every wait ends at the deadline of
 * the check, and a failure is worded for the stage's author. */
#pragma once

#include <signal.h>

#include "base/file.h"
#include "base/json.h"
#include "conform.h"

/* The stage under test. */
typedef struct {
    const char *name, *command;
    text_list overrides;
    json_t *description;
    json_t *shipped; /* the descriptions of our stages, by name */
    file_path folder;
    double timeout_seconds, deadline;
    int64_t replicas; /* of most trials */
} candidate;

extern volatile sig_atomic_t conform_interrupted;

/* A program whose output goes to files. It leads a process group, and dies with this process. */
typedef struct {
    pid_t pid;
    int code; /* -1 while it runs */
    file_path output, errors;
} child;

/* `words` ends with NULL. The files are named after `name`. */
child child_start(const candidate *of, const char *name, const char *const *words);
/* Fails at the deadline, with the child killed. */
bool child_wait(const candidate *of, child *self, error *err);
void child_kill(child *self);
/* "exited with code 3: LAST LINE" */
file_path child_describe_end(const child *self);
/* The JSON object that it printed, or NULL. */
json_t *child_answer(const child *self);

/* The option of that name in a description, or NULL. */
const json_t *description_option(const json_t *description, const char *name);
/* What a trial would pass to the candidate, as --NAME=VALUE. */
text_list candidate_flags(const candidate *self);
/* Makes the model that trials start from, and asks our stages for their options. */
bool candidate_prepare(candidate *self, error *err);

/* Set the fields up to `is_held`, and zero the rest. Starting it again resumes it. */
typedef struct {
    const char *name;
    const char *command; /* in place of the candidate's; "" for the shipped stage */
    int64_t replicas;    /* 0 for the usual */
    bool may_restart;
    bool is_held; /* in its middle, until trial_release or a stop */
    file_path folder;
    child supervisor;
} trial;

void trial_start(const candidate *of, trial *self);
/* Waits until a held trial is past its first checkpoint, and finds the candidate's process. */
bool trial_reach_middle(const candidate *of, trial *self, pid_t *stage_pid, error *err);
void trial_release(const trial *self);
/* Waits for it to exit with that code. */
bool trial_end(const candidate *of, trial *self, int code, error *err);

/* What the witness saw. Of a step that was trained twice, the second counts. */
typedef struct {
    int64_t step;
    double losses[CONFORM_STEPS + 1]; /* by step; NaN if there was none */
    int starts;
    bool changes_gradients;
    char weights_hash[128]; /* empty unless it finished */
} trial_result;

trial_result trial_read(const trial *self);
/* The records of a file of JSON lines; none if it is not there. */
json_t *read_records(const char *path);
