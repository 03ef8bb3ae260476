#include "compute/tables.h"

#include "base/text.h"
#include "compute/delta_workspace.h"

static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
}

named_table table_named(const char *name) {
    static const kernel_table gpu_sizes = {.resting_workspace_floats = GPU_WORKSPACE_BYTES / sizeof(float),
                                           .attention_workspace_floats = gpu_attention_workspace_floats,
                                           .convolution_workspace_floats = gpu_convolution_workspace_floats,
                                           .delta_workspace_floats = gpu_delta_workspace_floats};
    const named_table tables[] = {{"avx512", &avx512_kernels, has_avx512()},
                                  {"avx2", &avx2_kernels, has_avx2()},
                                  {"sse2", &sse2_kernels, true},
                                  {"ref", &ref_kernels, true},
                                  {"cuda", &gpu_sizes, false}};
    size_t i = 0;
    while (text_equal(name, "auto") ? !tables[i].runs_here : !text_equal(name, tables[i].name))
        CHECK(++i < COUNT(tables));
    return tables[i];
}
