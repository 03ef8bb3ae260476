/* The processes of a pipeline: starting them, talking to them, and making sure that none is left. */
#pragma once

#include "wire/lifeline.h"
#include "wiring.h"

typedef struct {
    char *name;
    member *owner;
    int rank;
    pid_t pid;
    bool alive;
    int exit_status;
    lifeline line;
    int errors; /* its standard error */
    int64_t errors_offset;
    char *doing;
    json_t *report; /* that came with `ready` */
    bool ready;
    bool may_exit; /* it has said `end`, or was told to finish */
} process;

typedef VECTOR(process) crew;

/* Starts the stages that take part in the hello's `command`; each hello gets the process's own fields added. Standard
 * error goes to files in `log_folder`, unless that is NULL. */
bool crew_start(crew *self, const pipeline *line, const wiring *wires, const json_t *hello, const char *log_folder,
                error *err);

/* Takes over the message. */
void crew_tell_all(crew *self, json_t *message);
void process_finish(process *self);
void process_kill(const process *self);

/* Sleeps until a lifeline or `descriptor` is readable, or for `seconds`; sends what is waiting to be sent. */
void crew_wait(crew *self, int descriptor, double seconds);
/* A process that has just ended, or NULL. Whatever it left in its process group is killed. */
process *crew_reap(crew *self);

/* Whether it takes other stages' records, and so must be the last to go. */
bool process_keeps_records(const process *self);
