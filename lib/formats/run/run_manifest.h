/* A run's run.pipe, as the supervisor writes it: the stages with their keys, and the edges between them. */
#pragma once

#include "base/json.h"

typedef struct {
    char *from, *to; /* `from` may be "*" */
    bool both_ways;
} run_manifest_edge;

typedef struct {
    buffer text;
    json_t *sections; /* name to key to text, in the file's order, without [wiring] */
    VECTOR(run_manifest_edge) edges;
} run_manifest;

/* It is empty if the run has no run.pipe yet. Lines that make no sense are passed over. */
run_manifest run_manifest_read(const char *run_folder);
void run_manifest_free(run_manifest *self);

/* NULL if it is unset. */
const char *run_manifest_value(const run_manifest *self, const char *section, const char *key);
/* The first stage with a one-way edge to `stage`, which on the batches' path is the one that feeds it; or NULL. */
const char *run_manifest_feeder(const run_manifest *self, const char *stage);
