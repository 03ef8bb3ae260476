/* Hashes that tell whether two processes have the same layers. They are hashes of the weights' values, so the files'
 * type and sharding do not matter. They find mistakes and damage, and do not resist forgery. */
#pragma once

#include "models/load.h"

typedef struct {
    json_t *config;   /* config.json, without what no layer depends on */
    int64_t seed;     /* of random weights; -1 for those from files */
    uint64_t model;   /* of the config, and of a sample of each tensor of every layer */
    uint64_t *layers; /* for each layer, of all its weights; 0 until it is hashed */
} fingerprint;

/* Hashes the config and a small sample of each layer's tensors. `seed` is the run's. */
bool fingerprint_sample(const model_architecture *architecture, const model_source *source, int64_t seed,
                        fingerprint *out, error *err);
/* Hashes all the weights of these layers, reading them piece by piece. */
bool fingerprint_hash(fingerprint *self, const model_architecture *architecture, const model_source *source,
                      layer_range layers, error *err);
uint64_t fingerprint_of(const fingerprint *self, layer_range layers);

/* What a server says of its model. */
json_t *fingerprint_describe(const fingerprint *self);
/* Whether a server's description is of this model, as far as the samples tell. The error is worded to follow the
 * server's name. */
bool fingerprint_check(const fingerprint *self, const json_t *described, error *err);
