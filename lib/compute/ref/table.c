#include "compute/ref/ref.h"
#include "compute/tables.h"

#define ENTRY(name) .name = ref_##name,
const kernel_table ref_kernels = {.attention_workspace_floats = ref_attention_workspace_floats,
                                  .convolution_workspace_floats = ref_convolution_workspace_floats,
                                  .delta_workspace_floats = ref_delta_workspace_floats,
                                  KERNELS(ENTRY)};
