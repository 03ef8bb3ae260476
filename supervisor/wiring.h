/* Matches the manifest's edges to the ports that stages describe, and then gives them sockets and segments. */
#pragma once

#include "pipeline.h"
#include "spawn.h"

typedef struct {
    const member *owner;
    const json_t *port;       /* from its description */
    descriptor_list segments; /* by rank, once opened */
} plug;

typedef struct {
    size_t server, dialler; /* plugs */
} connection;

typedef struct {
    VECTOR(plug) plugs;
    VECTOR(connection) connections;
    file_path socket_folder;
} wiring;

/* Refuses an edge that matches no ports, and a port that is left open or wired twice. */
bool wiring_match(wiring *self, const pipeline *line, error *err);

/* Drops the stages that take no part in `command`, and creates the sockets' folder and the segments. The folder's name
 * derives from `run_folder`, if there is one, so that the next start sweeps what a killed supervisor left. */
bool wiring_open(wiring *self, const char *command, const char *run_folder, error *err);
void wiring_close(wiring *self);

/* "trainer.0"; a stage that cannot have several processes goes by its own name. */
file_path process_name(const member *owner, int rank);

/* The `ports` of one process's hello, and the descriptors that it must inherit for them. */
json_t *wiring_describe(const wiring *self, const member *owner, int rank, descriptor_list *inherited);

/* Appends a new segment, whose descriptor a child can inherit as it is. */
bool wiring_add_segment(descriptor_list *segments, error *err);
