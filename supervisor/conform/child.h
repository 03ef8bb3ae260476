/* The programs that `gradpipe conform` starts. Their output goes to files, and every wait for one ends at the deadline
 * of the check, or at an interrupt. */
#pragma once

#include <signal.h>

#include "base/file.h"
#include "supervisor/run/spawn.h"

typedef struct {
    file_path folder;
    double timeout_seconds, deadline;
} work_folder;

extern volatile sig_atomic_t conform_interrupted;

/* Sleeps for a moment. Fails once there is to be no more waiting. */
bool work_folder_sleep(const work_folder *self, error *err);

typedef struct {
    spawned process;
    bool has_ended;
    int status; /* as waitpid gives it */
    file_path output, errors;
} child;

/* `command` goes through sh -c, with the `arguments`, which end with NULL. The files are named after `name`. */
child child_start(const work_folder *bench, const char *name, const char *command, const char *const *arguments);
#define GRADPIPE_COMMAND "exec gradpipe"

bool child_has_ended(child *self);
/* If it fails, the child has been killed. */
bool child_wait(const work_folder *bench, child *self, error *err);
void child_kill(child *self);

/* The rest is for one that has ended. */
bool child_exited_with(const child *self, int code);
/* "exited with code 3: LAST LINE" */
file_path child_describe_end(const child *self);
/* The JSON object that it printed, or NULL. */
json_t *child_answer(const child *self);
