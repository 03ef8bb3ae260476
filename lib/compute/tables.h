/* The kernel tables that are linked in, and what the CPU's have in common. */
#pragma once

#include "compute/device.h"

extern const kernel_table ref_kernels, sse2_kernels, avx2_kernels, avx512_kernels;

typedef struct {
    const char *name;            /* static */
    const kernel_table *kernels; /* for "cuda" only the sizes of its workspaces; the kernels are the plug-in's */
    bool runs_here;              /* on this processor */
} named_table;

/* By a name that device_settings allows. */
named_table table_named(const char *name);

/* Waking the threads costs about as much as passing over this many elements. */
static inline int threads_for(const device *on, int64_t elements) {
    return elements < 16384 ? 1 : on->settings.threads;
}

/* Makes a CPU table round its activations to the device's 16-bit precision, after calling the device's `unrounded`. */
void rounding_wrap(kernel_table *table);
