/* The kernel tables that are linked in. Only device.c chooses among them. */
#pragma once

#include "compute/kernels.h"

extern const kernel_table ref_kernels, sse2_kernels, avx2_kernels, avx512_kernels;

void onednn_matmul(device *on, const matmul_args *args);
void onednn_convolve(device *on, const convolve_args *args);
void onednn_convolve_input_grad(device *on, const convolve_input_grad_args *args);
void onednn_convolve_weight_grad(device *on, const convolve_weight_grad_args *args);
int64_t onednn_convolution_workspace_floats(const device *on, const window_shape *shape);

/* Makes a CPU table round its activations to the device's 16-bit precision, after calling the device's `unrounded`. */
void rounding_wrap(kernel_table *table);
