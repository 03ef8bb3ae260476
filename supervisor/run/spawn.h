/* Starting a stage's program. Each process leads a process group of its own, and the whole group dies with this
 * process. */
#pragma once

#include <sys/types.h>

#include "base/json.h"
#include "base/text.h"

typedef VECTOR(int) descriptor_list;

typedef struct {
    const char *stage;   /* gradpipe-STAGE beside this program is run, */
    const char *command; /* unless this is set, which goes through sh -c */
    const char *mode;    /* --describe, --check, or NULL */
    const text_list *flags;
    int output, errors; /* descriptors; -1 keeps standard output */
    int lifeline;       /* or -1 */
    descriptor_list inherited;
} spawn_request;

typedef struct {
    pid_t pid;
    int tether; /* a pipe's writing end. When it closes, the kernel kills the group */
} spawned;

bool spawn(const spawn_request *request, spawned *out, error *err);
/* Whether this child has ended. Until it is reaped its id cannot go to another process, so it is still ours to kill. */
bool spawn_has_ended(pid_t child);
/* Kills what is left of its group, waits for it, and returns its wait status. */
int spawn_reap(const spawned *process);

/* Whether a wait status is that of SIGKILL. */
bool spawn_was_killed(int status);

/* Runs the program to its end, for at most `seconds`, and gives the JSON object that it prints, with its exit code. One
 * that is killed is asked again, a few times. */
bool spawn_ask(spawn_request request, double seconds, json_t **answer, int *code, error *err);

/* An unnamed file that holds a stage's standard error. */
int spawn_scratch_file(void);
/* Prints what was written to `errors` since `offset`, such as a traceback, if that is more than a line. */
void spawn_show_errors(int errors, int64_t offset);
/* "exited with code 3: LAST LINE", from a wait status and what was written to `errors` since `offset`. */
char *spawn_describe_end(int status, int errors, int64_t offset);
