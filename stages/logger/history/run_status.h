/* A run's state and its processes at one moment: status.json, and what /proc adds while they run on this machine. */
#pragma once

#include "base/json.h"

/* A figure that is not known is NaN. Texts are borrowed from the run_status, and are not yet printable. */
typedef struct {
    const char *name, *state;
    const char *doing, *waits_for, *command; /* or NULL */
    const json_t *table;                     /* its own; or NULL */
    int64_t pid;
    double waited_seconds, queue, restarts;
    double resident_bytes, processor_seconds, cores; /* over its process group */
    bool frozen;                                     /* as by SIGSTOP */
} process_status;

typedef struct {
    json_t *status;
    const char *state; /* `failed` if its supervisor was killed; `unknown` without a status.json */
    const char *cause; /* or NULL */
    bool live;
    int64_t pid;
    double measured_time;
    VECTOR(process_status) entries;
} run_status;

run_status run_status_read(const char *run_folder);
/* Fills in the figures from /proc. `cores` is the use since `earlier` was measured. */
void run_status_measure(run_status *self, const run_status *earlier);
void run_status_free(run_status *self);

const process_status *run_status_find(const run_status *self, const char *name);
/* Whether it is the process of that stage, or one of them: `trainer.1` is one of `trainer`. */
bool process_is_of(const char *name, const char *stage);
