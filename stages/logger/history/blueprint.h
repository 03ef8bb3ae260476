/* A run's run.pipe, as the supervisor writes it: the stages with their keys, and the edges between them. */
#pragma once

#include "base/json.h"

typedef struct {
    char *from, *to; /* `from` may be "*" */
    bool both_ways;
} blueprint_edge;

typedef struct {
    buffer text;
    json_t *sections; /* name to key to text, in the file's order, without [wiring] */
    VECTOR(blueprint_edge) edges;
} blueprint;

/* It is empty if the run has no run.pipe yet. Lines that make no sense are passed over. */
blueprint blueprint_read(const char *run_folder);
void blueprint_free(blueprint *self);

/* NULL if it is unset. */
const char *blueprint_value(const blueprint *self, const char *section, const char *key);
/* The first stage with a one-way edge to `stage`, which on the batches' path is the one that feeds it; or NULL. */
const char *blueprint_feeder(const blueprint *self, const char *stage);
