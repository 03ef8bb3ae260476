/* The vectorised, threaded kernels. Each file here is compiled once for each instruction set, whose name ISA prefixes
 * its symbols. Results do not depend on the number of threads. */
#pragma once

#include <omp.h>

#define FLOAT_ACTIVATIONS
#include "compute/cpu/vec.h"
#include "compute/tables.h"

#define JOIN(a, b) a##_##b
#define JOIN_EXPANDED(a, b) JOIN(a, b)
#define NAMED(name) JOIN_EXPANDED(ISA, name)
#define KERNEL(name) void NAMED(name)(device * on, const name##_args *args)

#define DECLARE(name) KERNEL(name);
KERNELS(DECLARE)
#undef DECLARE

int64_t NAMED(attention_workspace_floats)(const device *on, const attention_shape *shape, bool gradient);
int64_t NAMED(convolution_workspace_floats)(const device *on, const window_shape *shape);
int64_t NAMED(delta_workspace_floats)(const device *on, const delta_shape *shape, bool gradient);

/* A convolution, or its input's gradient: each pixel of a destination sums some pixels of a source, times matrices. */
typedef struct {
    const window_shape *shape;
    bool backward, accumulates;
    const float *source;
    const void *weights;
    dtype weight_type;
    float *destination;
    int64_t depth, width; /* the channels of the source, and of the destination */
} window_sweep;

/* For the shapes that it suits. */
bool NAMED(winograd_suits)(const window_shape *shape);
int64_t NAMED(winograd_workspace_floats)(const device *on, const window_shape *shape);
void NAMED(winograd_sweep)(const device *on, const window_sweep *sweep, float *workspace);
void NAMED(winograd_weight_grad)(const device *on, const convolve_weight_grad_args *args);

/* A right operand that exists only as it is packed: `depth` rows from `first` on, as tile.h's panels. */
typedef struct {
    void (*pack)(const void *context, float *panels, int64_t first, int64_t depth, int64_t left, int64_t columns);
    const void *context;
} gatherer;

/* matmul with `b`, unless that is NULL, in place of the arguments' own. */
void NAMED(matmul_gathering)(device *on, const matmul_args *args, const gatherer *b);

/* What matmul packs into: a block of B that stays in L2, and a band of a transposed A. */
enum { B_BLOCK_FLOATS = 81 << 10, MOST_DEPTH = 288, A_BAND_ROWS = 48 };
enum { THREAD_WORKSPACE_FLOATS = B_BLOCK_FLOATS + MOST_DEPTH * A_BAND_ROWS };

/* Where part `part` of `parts` near-equal parts of `count` starts. */
static inline int64_t part_start(int64_t count, int64_t part, int64_t parts) {
    return count * part / parts;
}

/* The size of the fewest equal pieces of at most `most`, in whole units. */
static inline int64_t even_piece(int64_t count, int64_t most, int64_t unit) {
    return round_up(divide_up(count, divide_up(count, most / unit * unit)), unit);
}

/* What dropout multiplies the columns from `first` on by. */
INLINE vec dropout_factors(const dropout_mask *mask, uint32_t row_key, int64_t first) {
    vec_bits bits = row_key + ((vec_bits)vec_lane_numbers() + (uint32_t)first) * DROPOUT_STRIDE;
    DROPOUT_MIX(bits);
    return (vec)((bits >= dropout_threshold(mask)) & (vec_mask)vec_of(dropout_gain(mask)));
}
