/* CUDA graphs, for passes so short that launching their kernels would take longer than running them. When such a pass
 * comes a second time with one shape, its launches are recorded, and from then on replayed. Ragged passes have few
 * shapes, since their sizes are rounded up (nn/tape/ragged.h). Whatever differs between passes of one shape lies in
 * device memory, so the results are the same bit for bit. */
#pragma once

#include "nn/tape/tape.h"

typedef struct {
    ragged_shape shape;
    bool trains;
    float gradient_scale;
    int64_t resting_bytes; /* with more, a buffer that the graph uses may have been given away */
} cuda_graph_key;

typedef struct {
    gpu_graph *graph;
    path_counts calls;
} cuda_graph_phase;

typedef struct {
    cuda_graph_key key;
    int64_t last_pass;
    bool may_record; /* a pass has built the libraries' plans and taken the memory, neither of which a graph may do */
    cuda_graph_phase phases[2];
} cuda_graph;

/* Ready when zeroed. */
typedef struct {
    cuda_graph kept[128];
    size_t count;
    int64_t passes;
    /* Of the pass under way. */
    cuda_graph *current; /* or NULL */
    enum { GRAPH_OFF, GRAPH_CAPTURING, GRAPH_REPLAYING } mode;
    double flops_before;
    path_counts calls_before;
    kernel_table kernels; /* while the device's are muted */
} cuda_graph_cache;

/* Call these before and after a pass over the tape's rows. Only a pass that `only_launches` kernels can be a graph. */
void cuda_graph_begin_pass(cuda_graph_cache *cache, const tape *t, bool only_launches);
void cuda_graph_end_pass(cuda_graph_cache *cache, const tape *t);

/* Around the ops of each phase. Under a replay they launch nothing, and only count their work and their memory. */
void cuda_graph_begin_phase(cuda_graph_cache *cache, device *on, int phase);
void cuda_graph_end_phase(cuda_graph_cache *cache, device *on, int phase);
