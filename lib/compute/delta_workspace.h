/* What the gated delta rule's CUDA kernels pass to each other. It is plain C, since a memory plan needs its size
 * without the plug-in. Nothing in it grows with the number of records. */
#pragma once

#include "compute/device.h"

/* Keys are padded with zeros to whole steps of the tensor cores, and values to whole slices of a state's columns. */
enum { DELTA_KEY_STEP = 16, DELTA_SLICE = 32 };

/* The tokens of a chunk. 64 would not fit Turing's shared memory, nor with floats that of some later GPUs. */
#define DELTA_CHUNK(element_bytes, turing) ((element_bytes) == 2 && !(turing) ? 64 : 32)

/* Where each array starts, in bytes. Those without a type here have the activations'. */
typedef struct {
    int64_t units;         /* [2 * key_heads, tokens, padded keys]: q, then k */
    int64_t inverse_norms; /* float [2 * key_heads, tokens] */
    int64_t gates;         /* 4 floats [value_heads, tokens] */
    int64_t inverses;      /* [value_heads, tokens, chunk]: of each chunk's I + beta L */
    int64_t u, u_grads;    /* [value_heads, tokens, padded values] */
    /* [tokens / chunk + 1, value_heads, padded keys, padded values]. Only a chunk that follows another has a state to
     * start from. Such chunks start a whole chunk apart, so a first token / chunk is a place of their own. */
    int64_t states, state_grads;
    int64_t terms; /* float [2, value_heads, tokens]: of the gradients of a_log and dt_bias */
    int64_t bytes;
} delta_workspace;

static inline int64_t delta_reserve(delta_workspace *plan, int64_t bytes) {
    const int64_t start = plan->bytes;
    plan->bytes += round_up(bytes, 256);
    return start;
}

static inline delta_workspace delta_workspace_of(const device *on, const delta_shape *shape, bool gradient) {
    const delta_layout *layout = &shape->layout;
    const int64_t element = activation_bytes(on, 1), word = sizeof(float);
    const int64_t chunk = DELTA_CHUNK(element, gpu_is_turing(on->settings.capability));
    const int64_t keys = round_up(layout->key_width, DELTA_KEY_STEP), units = 2 * layout->key_heads * shape->tokens;
    const int64_t values = round_up(layout->value_width, DELTA_SLICE), rows = layout->value_heads * shape->tokens;
    const int64_t states = (shape->tokens / chunk + 1) * layout->value_heads * keys * values;
    delta_workspace plan;
    plan.bytes = 0;
    plan.units = delta_reserve(&plan, units * keys * element);
    plan.inverse_norms = delta_reserve(&plan, units * word);
    plan.gates = delta_reserve(&plan, rows * 4 * word);
    plan.inverses = delta_reserve(&plan, rows * chunk * element);
    plan.u = delta_reserve(&plan, rows * values * element);
    plan.states = delta_reserve(&plan, states * element);
    plan.u_grads = delta_reserve(&plan, gradient ? rows * values * element : 0);
    plan.state_grads = delta_reserve(&plan, gradient ? states * element : 0);
    plan.terms = delta_reserve(&plan, gradient ? 2 * rows * word : 0);
    return plan;
}

static inline int64_t gpu_delta_workspace_floats(const device *on, const delta_shape *shape, bool gradient) {
    return delta_workspace_of(on, shape, gradient).bytes / (int64_t)sizeof(float);
}
