/* A manifest made concrete: each stage has described itself and accepted its options. The supervisor knows no option of
 * any stage; a key is valid because a stage declares it. */
#pragma once

#include "base/file.h"
#include "base/options.h"
#include "description.h"
#include "manifest.h"
#include "supervisor/run/spawn.h"

#define GRADPIPE_VERSION "0.1.0"

typedef struct {
    const char *name;
    const char *command; /* NULL for the shipped program */
    const char *origin;
    json_t *description;
    text_list flags;
    int processes;
    json_t *values;       /* by option's name, canonical; resolved ones replace `auto` */
    json_t *fingerprints; /* by option's name: the `fingerprint` that was resolved, and any `former` one */
    bool is_added_logger; /* see pipeline_settle_added_logger */
} pipeline_stage;

/* The keys of [run] that are the supervisor's own. */
typedef struct {
    const char *dir;
    int64_t max_restarts;
    interval stall_timeout;
    int64_t hosts, host_rank;
    const char *leader, *key;
    interval host_timeout, rejoin_timeout;
    bool shard_across_hosts;
} run_settings;

json_t *pipeline_describe_own_keys(void);

typedef struct {
    manifest manifest;
    run_settings settings;
    json_t *own_values; /* the same, canonical */
    file_path folder;   /* of the run */
    bool has_saved;     /* a run that is resumed has a checkpoint or a final/, and so is held to its keys */
    json_t *earlier;    /* the keys in its run.pipe, by full name; NULL if it is not resumed */
    VECTOR(pipeline_stage) stages;
    int joiners; /* how many of them pipeline_join has put in */
} pipeline;

/* From self->manifest, overrides applied. It starts nothing that outlives the call and writes no file. If it `resumes`,
 * the keys that are unset take the values of the run in its folder. */
bool pipeline_assemble(pipeline *self, bool resumes, error *err);

/* Makes `owner` the stage that `command` is, with those of the manifest's keys that it declares; the others' names go
 * to the array `dropped`. On failure it stays as it was. */
bool pipeline_replace(pipeline *self, pipeline_stage *owner, const char *command, json_t *dropped, error *err);

/* ---- Loggers that `gradpipe ctl add` brings. Only the logger that is added beside the user's moves for them. ---- */

enum { PIPELINE_MOST_JOINERS = 16 };

/* Whether another stage may join under this name. */
bool pipeline_check_joiner_name(const pipeline *self, const char *name, error *err);
/* Whether the stage, as it has described itself, is a logger that can work beside the others. */
bool pipeline_check_joiner(const pipeline *self, const pipeline_stage *logger, error *err);
/* Puts it in, with an edge from all stages, and returns its place. */
pipeline_stage *pipeline_join(pipeline *self, pipeline_stage logger);
/* Undoes the last pipeline_join. */
void pipeline_leave(pipeline *self);

/* If the user's logger does not write metrics.jsonl, the shipped logger is added beside it, as the last stage and with
 * the same edges. pipeline_settle_added_logger adds or removes it, and leaves the other stages where they are. */
bool pipeline_needs_added_logger(const pipeline *self);
bool pipeline_has_added_logger(const pipeline *self);
bool pipeline_settle_added_logger(pipeline *self, error *err);

/* Refuses a command if a stage that it needs does not take part in it. `run` needs all stages, and the other commands
 * need the loader. For `eval`, it also refuses an override that would be ignored. */
bool pipeline_check_command(const pipeline *self, const char *command, error *err);

pipeline_stage *pipeline_find(const pipeline *self, const char *name);

static inline bool stage_declares(const pipeline_stage *self, const char *list, const char *word) {
    return description_lists(self->description, list, word);
}

/* NULL while there is none. */
static inline const char *stage_resolved_fingerprint(const pipeline_stage *self, const char *key) {
    return json_get_text(json_object_get(self->fingerprints, key), "fingerprint");
}

static inline const json_t *stage_declared_port(const pipeline_stage *self, const char *type, const char *direction) {
    return description_port(self->description, type, direction);
}

/* The stages that write to the run folder: a checkpointer, and a logger. */
static inline bool stage_takes_snapshots(const pipeline_stage *self) {
    return stage_declared_port(self, "snapshots", "in");
}

static inline bool stage_writes_the_run(const pipeline_stage *self) {
    return stage_takes_snapshots(self) || stage_declared_port(self, "events", "in");
}

/* Whether an option that is set `uses` this key of [run]. */
bool pipeline_uses(const pipeline *self, const char *key);

/* Sets `declared`, a const json_t *, to each option that a stage declares. */
#define EACH_DECLARED(declared, owner)                                                                               \
    for (size_t index_ = 0; ((declared) = json_array_get(json_object_get((owner)->description, "options"), index_)); \
         index_++)

/* An option's name as a user writes it: "trainer.lr" for "lr", and "run.seed" as it is. */
file_path option_full_name(const pipeline_stage *owner, const char *key);
/* Puts the option's name, and the file and line that set it, before the message. */
void pipeline_locate_error(const pipeline *self, const pipeline_stage *owner, const char *key, error *err);
