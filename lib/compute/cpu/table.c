#include "compute/cpu/cpu.h"

#define ENTRY(name) .name = NAMED(name),
const kernel_table NAMED(kernels) = {.resting_workspace_floats = THREAD_WORKSPACE_FLOATS,
                                     .attention_workspace_floats = NAMED(attention_workspace_floats),
                                     .convolution_workspace_floats = NAMED(convolution_workspace_floats),
                                     .delta_workspace_floats = NAMED(delta_workspace_floats),
                                     KERNELS(ENTRY)};
