/* The state of a supervised run, and what the files that work on it ask of each other. supervise.c has the loop;
 * generation.c starts the stages; lifeline_handlers.c takes in what they say; recovery.c answers deaths; rescue.c saves
 * what the trainers hold first; liveness.c finds what is frozen; control.c serves `gradpipe ctl`; swap.c changes
 * or adds a stage, and finishing.c ends the run early; hosts/hosts.h joins several hosts. */
#pragma once

#include "base/system/meter.h"
#include "budget.h"
#include "processes.h"
#include "supervise.h"
#include "supervisor/hosts/placing.h"
#include "supervisor/manifest/inquiry.h"

/* How long stages get to exit after `finish`. */
enum { FINISH_SECONDS = 60, FAILED_FINISH_SECONDS = 2 };

typedef struct host_group host_group;

/* A connection from `gradpipe ctl`. */
typedef struct {
    lifeline line;
    json_t *request; /* NULL until it has come */
    int64_t ticket;  /* of the order that the trainer has been given for it; else 0 */
    bool answered;
} client;

typedef enum {
    SWAP_NONE,
    SWAP_ASKING,  /* the new stage is describing itself */
    SWAP_STANDBY, /* standbys are starting */
    SWAP_PAUSING,
    SWAP_SAVING,
    SWAP_REPLACING,  /* the old processes are leaving */
    SWAP_RESTARTING, /* all start again, with the new stage */
} swap_phase;

typedef struct {
    swap_phase phase;
    client *asker;
    inquiry questions;
    pipeline_stage *target, other; /* `other` is the old or the new stage, whichever is not in the pipeline */
    bool in_place, installed, paused_for_it;
    bool adds; /* the new stage is a further logger, and `target` is NULL while it is not installed */
    int64_t ticket, step;
    json_t *dropped; /* the manifest's keys that the new stage does not have */
} stage_swap;

/* It outlasts rollbacks. */
typedef struct {
    char *cause;    /* NULL unless the run is to finish early */
    int64_t step;   /* not before this one */
    int64_t ticket; /* of the order that this generation's trainer has been given; else 0 */
} finish_request;

typedef struct {
    bool is_on;
    bool has_saved;   /* and no step has been taken since */
    size_t left;      /* how many of the spared processes were alive when they were last told */
    double work_time; /* when any of them last did more than wait */
} rescue_state;

typedef struct {
    pipeline *line;
    const char *command;
    const json_t *arguments;
    bool is_run;
    bool has_folder; /* `check` looks at the run folder too */
    int signals;
    file_path sockets, logs;
    double now; /* counts only the time in which the supervisor itself ran */

    /* The whole run. */
    json_t *length;          /* as it was written, before any stage resolved it */
    json_t *previous_status; /* stands again if this start is refused */
    json_t *identity;        /* from the first go on */
    json_t *kept, *restarts; /* by process's name */
    json_t *records;         /* the supervisor's own, as `record` messages */
    restart_budget budget;
    finish_request finish;
    int64_t generation, incarnations;
    bool stopping, failed, paused;
    int interrupts;
    outcome *outcome;
    error *err;

    /* One generation, from start to end or rollback. */
    wiring wires;
    process_list processes;
    json_t *facts;                        /* the messages, by name */
    json_t *saved_identity;               /* of the checkpoint that it resumes */
    json_t *pins;                         /* that the stages have reported */
    const pipeline_stage *gives_up_after; /* the run fails for the cause in `err` once this stage is back */
    bool going;
    bool rolling_back;
    bool concluded;              /* the work is done, and no death can undo it */
    const pipeline_stage *ender; /* the stage that has said `end` */
    double deadline;             /* for those still alive, once the end has begun; else 0 */
    double start_time;           /* of the next generation, in a rollback */
    double work_time;            /* when any process last did more than wait */
    double probe_time;
    rescue_state rescue;

    VECTOR(client *) clients;
    int64_t tickets;
    stage_swap swap;

    host_place place;
    file_path home;    /* of this host's lock, status and logs */
    host_group *group; /* NULL unless several hosts run */

    int listener;
    bool status_stale;
    double status_time, notice_time;
    meter bar;
} supervisor;

/* ---- supervise.c ---- */

/* Ends the run. Only the first cause counts. */
void supervisor_fail(supervisor *self, const error *cause);
/* Tells all to finish, and kills what is left after `seconds`. */
void supervisor_begin_end(supervisor *self, double seconds);
void supervisor_on_signal(supervisor *self, int number);
void supervisor_stop(supervisor *self, const char *by);
/* Sets the outcome to a stop without a checkpoint of its own. */
void supervisor_forgo_save(supervisor *self);
/* Takes over the fields. */
void supervisor_record(supervisor *self, const char *event, json_t *fields);
/* A line on standard error, beside the logger's live one. */
void supervisor_notice(supervisor *self, const char *format, ...) PRINTF_LIKE(2);
void supervisor_publish_status(supervisor *self);

/* ---- generation.c ---- */

/* Call it once no process of the last generation is alive. */
void generation_start(supervisor *self);
/* Starts all of a stage's processes. */
bool generation_start_stage(supervisor *self, pipeline_stage *owner, process_role role, error *err);
/* identity_check, against both the checkpoint that is resumed and the run so far. */
bool generation_check_identity(const supervisor *self, bool complete, error *err);
/* Says go, or concludes a command that needs no more than `ready`. */
void generation_on_all_ready(supervisor *self);
void generation_say_go(supervisor *self, process *to);

/* ---- lifeline_handlers.c ---- */

void handle_lifeline(supervisor *self, process *from);

/* ---- recovery.c ---- */

void recovery_on_exit(supervisor *self, process *ended);
/* Has all finish, and start again from the newest checkpoint after `delay_seconds`. */
void recovery_roll_back(supervisor *self, double delay_seconds);
/* Starts the replacements that are due, and puts in those that are ready. */
void recovery_attend(supervisor *self);
/* For a stage and those joined to it. */
bool recovery_start_joined(supervisor *self, const pipeline_stage *owner, process_role role, error *err);
bool recovery_are_ready(const supervisor *self, const pipeline_stage *owner, process_role role);
/* Once their predecessors are gone. */
void recovery_put_in(supervisor *self, const pipeline_stage *owner, process_role role);

/* ---- rescue.c ---- */

/* Call it just before a failure or a rollback. It does nothing unless a trainer and the checkpointer can still save. */
void rescue_begin(supervisor *self);
/* Takes a message of a process that is spared. */
void rescue_on_message(supervisor *self, const process *from, const json_t *message);
/* Ends a rescue that is over, and begins one for a stop that is held up. */
void rescue_attend(supervisor *self);
void rescue_end(supervisor *self);

/* ---- liveness.c ---- */

/* Kills what is frozen, and says who is being waited for. */
void liveness_attend(supervisor *self);

/* ---- control.c ---- */

bool control_open(supervisor *self, error *err);
void control_add_descriptors(const supervisor *self, descriptor_list *list);
void control_attend(supervisor *self);
/* Gives the trainer an order, and returns its ticket; 0 if no stage takes such orders. */
int64_t control_order(supervisor *self, const char *type);
/* The same for a whole message, which it takes over. */
int64_t control_send_order(supervisor *self, json_t *order);
void control_on_did(supervisor *self, const json_t *message);
/* After a go: the new trainer has to be told again. */
void control_repeat_orders(supervisor *self);
/* Takes over the fields; `cause` among them means failure. */
void control_answer(client *asker, json_t *fields);
/* Answers everyone, from how the run ended. */
void control_close(supervisor *self);

/* ---- finishing.c ---- */

/* Has the run finish after `step`, or at once if it is past that. Of two requests, the earlier step counts. False if no
 * stage takes that order. */
bool finishing_request(supervisor *self, int64_t step, const char *cause);
/* Gives the order, unless this generation's trainer has it. */
void finishing_attend(supervisor *self);
/* Whether that was its order. */
bool finishing_on_did(supervisor *self, const json_t *message);

/* ---- joining.c ---- */

/* Whether all that send records can dial one more logger while they run. */
bool joining_fits_in_place(const supervisor *self, const pipeline_stage *logger);
/* Puts it into the pipeline, and into the wiring if that is open. Returns its place. */
pipeline_stage *joining_install(supervisor *self, pipeline_stage logger);
void joining_uninstall(supervisor *self, pipeline_stage *logger);
/* Has the others dial it. */
void joining_announce(supervisor *self, const pipeline_stage *logger);

/* ---- swap.c ---- */

/* For the requests `swap` and `add`. */
void swap_begin(supervisor *self, client *asker);
void swap_attend(supervisor *self);
/* Whether that was the swap's order. */
bool swap_on_did(supervisor *self, const json_t *message);
/* A standby has published a fact that is not its predecessor's, so all have to start again. */
void swap_give_up_place(supervisor *self);
/* Between two generations. */
void swap_on_restart(supervisor *self);
void swap_on_go(supervisor *self);
/* Puts the old stage back and tells the asker why. False if no swap is under way. */
bool swap_abandon(supervisor *self, const error *cause);
