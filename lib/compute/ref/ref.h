/* The reference kernels: scalar, summing in double, written like the formulas. They specify every other table. */
#pragma once

#include <math.h>

#define FLOAT_ACTIVATIONS
#include "compute/device.h"
#include "formats/quantized/four_bit.h"

#define DECLARE(name) void ref_##name(device *on, const name##_args *args);
KERNELS(DECLARE)
#undef DECLARE

#define KERNEL(name) void ref_##name(device *on __attribute__((unused)), const name##_args *args)

static inline float ref_load(const void *array, dtype type, int64_t index) {
    if (type == DTYPE_F32)
        return ((const float *)array)[index];
    float value;
    dtype_widen_range(type, array, index, 1, &value);
    return value;
}

static inline float ref_weight(const device *on, const void *array, dtype type, int64_t index) {
    if (!dtype_is_four_bit(type))
        return ref_load(array, type, index);
    float weight = four_bit_weight(type, array, index);
    dtype_round(on->settings.precision.matrices, &weight, 1);
    return weight;
}

int64_t ref_attention_workspace_floats(const device *on, const attention_shape *shape, bool gradient);
int64_t ref_convolution_workspace_floats(const device *on, const window_shape *shape);
int64_t ref_delta_workspace_floats(const device *on, const delta_shape *shape, bool gradient);
