/* The reference kernels: scalar, summing in double, written like the formulas. They specify every other table. */
#pragma once

#include <math.h>

#include "compute/device.h"

#define DECLARE(name) void ref_##name(device *on, const name##_args *args);
KERNELS(DECLARE)
#undef DECLARE

#define KERNEL(name) void ref_##name(device *on __attribute__((unused)), const name##_args *args)

int64_t ref_attention_workspace_floats(const device *on, const attention_shape *shape, bool gradient);
