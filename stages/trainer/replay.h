/* CUDA graphs, for passes so short that launching their kernels would take longer than running them. When such a pass
 * comes twice in a row with one shape, its launches are recorded, and from then on replayed without the ops. Whatever
 * differs between such passes lies in device memory, so the results are the same bit for bit. */
#pragma once

#include "nn/tape.h"

typedef struct {
    ragged_shape shape;
    bool trains;
    float gradient_scale;
    int64_t resting_bytes; /* with more, a block that the graph uses may have been given away */
} replay_key;

typedef struct {
    gpu_graph *graph;
    double flops;
    int64_t peak_bytes;
} replay_phase;

typedef struct {
    replay_key key;
    replay_phase phases[2];
} replay;

typedef struct {
    replay kept[16];
    size_t count;
    replay_key last;
    double last_flops; /* of the last pass; for the owner to set */
} replay_cache;

/* For the pass that the tape is about to run; NULL if it is to be launched as usual. */
replay *replay_find(replay_cache *cache, const tape *t);

/* Around each phase; both take NULL. The ops must run between them if the first is true. */
bool replay_begin(replay *self, tape *t, int phase);
void replay_end(replay *self, tape *t, int phase);
