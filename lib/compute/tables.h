/* The kernel tables that are linked in. Only device.c chooses among them. */
#pragma once

#include "compute/kernels.h"

extern const kernel_table ref_kernels, sse2_kernels, avx2_kernels;

void onednn_matmul(device *on, const matmul_args *args);
