/* The processes of a pipeline: starting them, talking to them, and making sure that none is left. */
#pragma once

#include "supervisor/manifest/wiring.h"
#include "wire/lifeline.h"

typedef enum {
    ROLE_REGULAR,
    ROLE_REPLACEMENT, /* starts in the place of one that died */
    ROLE_STANDBY,     /* starts beside one that is to be swapped out */
} process_role;

typedef struct {
    char *name;
    pipeline_stage *owner;
    const char *command; /* this and the next are the owner's, as of the process's start */
    bool beats;
    int rank;
    process_role role;
    spawned child;
    bool alive;
    int exit_status;
    lifeline line;
    int errors; /* its standard error */
    int64_t errors_offset;

    const char *kept_name; /* of its notes with the supervisor */
    bool ready, going;
    bool may_exit;  /* it has said `end`, or was told to finish */
    bool dismissed; /* it is being ended, so its messages and its death are ignored */
    bool replaced;  /* and another will take its place */
    bool spared;    /* it is dismissed, but lives until the trainers have saved */
    json_t *report; /* that came with `ready` */

    /* What it last said of itself. Times are the supervisor's own. */
    char *doing, *waits_for;
    double waited, heard_time, leave_time, noticed_time;
    json_t *queues, *table;
    double processor_seconds; /* when liveness last looked */
    double stop_time;         /* since when it has been seen stopped; else 0 */
    char *frozen_note;        /* why the supervisor killed it, if it did */
} process;

typedef VECTOR(process *) process_list;

/* Starts the process whose `owner`, `rank` and `role` are given. Its hello gets its own fields added. Standard error
 * goes to a file in `log_folder`, unless that is NULL. It joins the processes even if this fails. */
bool processes_add(process_list *self, const wiring *wires, process wanted, json_t *hello, const char *log_folder,
                   error *err);
/* Forgets a process that has ended; those after it move up. */
void processes_remove(process_list *self, process *ended);
process *processes_find(const process_list *self, const char *name);

/* Both take over the message. */
void processes_tell_all(process_list *self, json_t *message);
void process_tell(process *self, json_t *message);
void process_finish(process *self);
void process_kill(const process *self);

/* Sleeps until a lifeline or one of `others` is readable, or for `seconds`; sends what is waiting to be sent. */
void processes_wait(process_list *self, const descriptor_list *others, double seconds);
/* A process that has just ended, or NULL. Whatever it left in its process group is killed, and gone. */
process *processes_reap(process_list *self);

/* Whether it takes other stages' records, and so must be the last to exit. */
bool process_is_logger(const process *self);
