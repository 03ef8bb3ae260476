/* The skeleton that every stage shares: --help, --describe and --check, the lifeline, facts, signals and events.
 * A stage's main.c is its options, its ports and its loop. docs/protocol.md gives the same contract for stages in other
 * languages. */
#pragma once

#include <pthread.h>

#include "base/options.h"
#include "wire/lifeline.h"
#include "wire/port.h"

typedef struct stage stage;

/* A command that `gradpipe NAME` hands to this stage's program, outside any pipeline. */
typedef struct {
    const char *name;
    int (*main)(int argc, char **argv);
} stage_tool;

/* The lists end with a zeroed entry; those of words are separated by '|'. */
typedef struct {
    const char *name, *summary;
    const option_group *options;
    const port_spec *ports;
    const char *commands;   /* those of run, check, data and eval in which it takes part */
    const char *facts;      /* that it publishes */
    const char *orders;     /* the supervisor's messages that it wants from stage_take_order */
    bool restarts_in_place; /* docs/protocol.md says what that takes */
    bool spans_hosts;       /* likewise */
    bool keeps_record;      /* it writes metrics.jsonl */
    bool ranked;            /* its processes are named STAGE.RANK even when there is only one */
    bool common_segment;    /* all its processes share one */
    const stage_tool *tools;
    /* Judges the options together, touching no file, and may ask for more than one process. Optional. */
    bool (*check)(int64_t *processes, error *err);
    bool (*run)(stage *self, error *err);
} stage_spec;

typedef struct event_sender event_sender;

struct stage {
    const char *name;    /* "trainer.0" */
    int rank, processes; /* on this host */
    int host_rank, hosts;
    bool shards_across;          /* there are several hosts, and run.shard_across_hosts is on */
    const char *command;         /* what the user asked for: run, check, data or eval */
    const json_t *arguments;     /* that command's own flags */
    const char *folder;          /* the run's; NULL under data and eval */
    const option_group *options; /* the spec's */
    const json_t *values;        /* the options, as canonical text */
    bool was_finished;           /* the run had finished, and its length is unchanged */
    bool restarted;              /* it takes another process's place in a run that goes on */
    const json_t *kept;          /* by its predecessors, with stage_keep; complete only from go on */
    int64_t generation;          /* counts the rollbacks */
    bool stop_requested;
    bool finishing;   /* the run is over: return from the loop */
    json_t *rescue;   /* that message, once it has come: the run ends as soon as the trainers have saved */
    json_t *identity; /* from go on: what a resumed run must repeat */

    segment common; /* if the spec asks for it */

    /* Optional: called a few times a second while stage_receive waits. */
    void (*on_wait)(void *wait_context);
    void *wait_context;

    /* The skeleton's own. */
    const stage_spec *spec;
    port *ports;
    lifeline line;
    int signals;
    pthread_mutex_t telling;
    json_t *hello, *facts, *orders;
    event_sender *events;
    const char *progress_format;
    double progress_time;
    _Atomic int64_t progress_step; /* this and the rest are for the heartbeat */
    atomic_bool asleep, going;
    const char *_Atomic waits_for;
    _Atomic double wait_start;
};

int stage_main(int argc, char **argv, const stage_spec *spec);

/* Takes over a message for the supervisor. Any thread may call it. */
void stage_tell(stage *self, json_t *message);
/* Reports the cause and exits. */
_Noreturn void stage_fail(stage *self, const error *err);

port *stage_port(stage *self, const char *type);
bool stage_command_is(const stage *self, const char *command);

/* ---- Before go ---- */

/* Takes over the value. Only rank 0's word counts. */
void stage_publish(stage *self, const char *name, json_t *value);
/* Waits for a fact; NULL if no stage of this command publishes it. */
const json_t *stage_fact(stage *self, const char *name);

/* The value that an option of this stage had in the checkpoint that the run resumes or branches from; else NULL. */
const char *stage_trained_with(stage *self, const char *key);
/* The value that a key, such as loader.batch, had at the last start of the run that is resumed; else NULL. */
const char *stage_earlier_value(const stage *self, const char *full_key);
/* Whether an option's value was only kept from the run that is resumed, and not given for this start. */
bool stage_inherited(const stage *self, const char *key);
/* Whether it was, and a stage had chosen it. */
bool stage_derived(const stage *self, const char *key);
/* After a restart, the options as they were resolved when the run went, by name; else NULL. */
const json_t *stage_settled_values(const stage *self);
/* Whether this start's manifest or command line gives it a value, be that its default. */
bool stage_is_written(const stage *self, const char *key);
/* Whether the user asked for an option's default with `key=`, and so not for that value. */
bool stage_is_reset(const stage *self, const char *key);
/* Settles an option that was `auto` or unset, for run.pipe. */
void stage_resolve(stage *self, const char *key, const char *format, ...) PRINTF_LIKE(3);
/* Settles a RESUME_CONTENT option. */
void stage_fingerprint(stage *self, const char *key, uint64_t fingerprint);
/* The same, where an earlier release would have saved `former` for this content. */
void stage_fingerprint_or_former(stage *self, const char *key, uint64_t fingerprint, uint64_t former);

/* Waits for go. If the command needs no more of this stage, the process ends here. Takes over `report`, figures for
 * `gradpipe check`, which may be NULL. */
void stage_ready(stage *self, json_t *report);

/* ---- At any time ---- */

/* Says what the loop is doing. Cheap: while the format stays the same, it speaks a few times a second at most. */
void stage_progress(stage *self, int64_t step, const char *format, ...) PRINTF_LIKE(3);

/* Replaces the table that `status` and `top` show for this process; formats/run/status_table.h has its form. Takes it
 * over. Once a second is enough. */
void stage_show_table(stage *self, json_t *table);

/* Leaves a value, taken over, for this process's successors. It is safe once this returns. */
void stage_keep(stage *self, const char *name, json_t *value);
/* The oldest message of the spec's `orders` that has come, or NULL. */
json_t *stage_take_order(stage *self);

/* From now until it is called with NULL, the stage waits for this process, and counts as alive however long that takes.
 * The name must outlive the wait. */
void stage_waits_for(stage *self, const char *name);

/* Whether that process is gone for good, so that nothing is to be awaited from it. */
bool stage_has_lost(const stage *self, const char *name);

/* Takes in what the supervisor has said, and passes signals on to it. Never blocks. */
void stage_attend(stage *self);
/* Sleeps until `watched` has a message, `descriptor` is readable, the supervisor speaks or `seconds` pass, and attends.
 * Each may be absent: NULL, -1, negative. */
void stage_wait(stage *self, const port *watched, int descriptor, double seconds);
/* The next message on a port, waiting for it; NULL once the stage is finishing. It ends a stage_waits_for, and
 * on a port that dials, begins one. */
json_t *stage_receive(stage *self, port *from, int *peer);
