/* Matches the manifest's edges to the ports that stages describe, and then gives them sockets and segments. */
#pragma once

#include "pipeline.h"
#include "supervisor/run/spawn.h"

typedef struct {
    const pipeline_stage *owner;
    const json_t *port;          /* from its description */
    descriptor_list segments;    /* by rank, once opened */
    int endpoint, next_endpoint; /* if it serves: the numbers of where it listens, and where a replacement does */
} wired_port;

typedef struct {
    size_t server, dialler; /* ports */
} connection;

typedef struct {
    VECTOR(wired_port) ports;
    VECTOR(connection) connections;
    descriptor_list *common_segments; /* by stage: one, if it asks for it */
    int endpoints;                    /* given out so far */
    const pipeline *line;
    file_path socket_folder;
} wiring;

/* Refuses an edge that matches no ports, and a port that is left open or wired twice. */
bool wiring_match(wiring *self, const pipeline *line, error *err);

/* Creates the folder for a run's sockets. Its name derives from `run_folder`, if there is one, so that the next start
 * sweeps what a killed supervisor left. */
bool socket_folder_make(const char *run_folder, file_path *out, error *err);

/* Drops the stages that take no part in `command`, and creates the segments. */
bool wiring_open(wiring *self, const char *command, const char *socket_folder, error *err);
/* Also for a wiring that was only matched. Leaves it empty. */
void wiring_close(wiring *self);

/* "trainer.0"; a stage that cannot have several processes goes by its own name. */
file_path process_name(const pipeline_stage *owner, int rank);

/* Adds `ports` and `common_segment` to one process's hello, and lists the descriptors that it must inherit for them. */
void wiring_describe(const wiring *self, const pipeline_stage *owner, int rank, json_t *hello,
                     descriptor_list *inherited);

/* Whether another stage dials it, once the wiring is open. */
bool wiring_is_dialled(const wiring *self, const pipeline_stage *owner);

/* ---- Replacing a stage in place ---- */

/* Whether the two restart together, as a loader and the filters behind it do. True of a stage and itself. */
bool wiring_are_joined(const wiring *self, const pipeline_stage *a, const pipeline_stage *b);
/* Whether it and those joined to it can be replaced while the others go on. */
bool wiring_restarts_in_place(const wiring *self, const pipeline_stage *owner);
/* Whether the stage's present description suits the ports that it was wired with, so that it can start beside its
 * predecessor. */
bool wiring_still_fits(const wiring *self, const pipeline_stage *owner);

/* Gives the stage new endpoints, which only its new processes and those joined to them are told of. */
void wiring_prepare_endpoints(wiring *self, const pipeline_stage *owner);
/* Makes the new endpoints the current ones, and returns the `redial` messages that announce them. */
json_t *wiring_publish_endpoints(wiring *self, const pipeline_stage *owner);

/* A second process of the same name would cut the first one's link to a logger. So wiring_withhold_loggers gives its
 * hello endpoints where nobody listens, and wiring_redial_loggers later gives the `redial` messages with the real
 * ones. */
void wiring_withhold_loggers(const wiring *self, json_t *hello);
json_t *wiring_redial_loggers(const wiring *self);

/* ---- Adding a logger in place. Each follows the pipeline_join or pipeline_leave that it belongs to. ---- */

/* Wires the logger to all that send records. Nobody dials it until told. */
void wiring_add_logger(wiring *self, const pipeline_stage *logger);
/* Undoes the last wiring_add_logger. */
void wiring_remove_logger(wiring *self);
/* The `add_logger` message that has the others dial it. */
json_t *wiring_announce_logger(const wiring *self, const pipeline_stage *logger);
