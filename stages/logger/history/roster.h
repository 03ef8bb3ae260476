/* A run's state and its processes at one moment: status.json, and what /proc adds while they run on this machine. */
#pragma once

#include "base/json.h"

/* A figure that is not known is NaN. Texts are borrowed from the roster, and are not yet printable. */
typedef struct {
    const char *name, *state;
    const char *doing, *waits_for, *command; /* or NULL */
    const json_t *table;                     /* its own; or NULL */
    int64_t pid;
    double waited_seconds, queue, restarts;
    double resident_bytes, processor_seconds, cores; /* over its process group */
    bool frozen;                                     /* as by SIGSTOP */
} roster_entry;

typedef struct {
    json_t *status;
    const char *state; /* `failed` if its supervisor was killed; `unknown` without a status.json */
    const char *cause; /* or NULL */
    bool live;
    int64_t pid;
    double measured_time;
    VECTOR(roster_entry) entries;
} roster;

roster roster_read(const char *run_folder);
/* Fills in the figures from /proc. `cores` is the use since `earlier` was measured. */
void roster_measure(roster *self, const roster *earlier);
void roster_free(roster *self);

const roster_entry *roster_find(const roster *self, const char *name);
/* Whether it is the process of that stage, or one of them: `trainer.1` is one of `trainer`. */
bool process_is_of(const char *name, const char *stage);
