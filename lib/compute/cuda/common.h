/* What every file of the CUDA plug-in needs. It is parsed for each architecture, so it leaves out the large headers. */
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

extern "C" {
#include "base/random.h"
#include "compute/device.h"
#include "compute/plugin.h"
}

/* The first of CUDA_ARCHS. A build without sm_75 leaves out the kernels that only Turing runs. */
#ifndef OLDEST_CAPABILITY
#define OLDEST_CAPABILITY 75
#endif

namespace cuda_plugin {

cudaStream_t main_stream(const device *on);

struct gpu_limits {
    size_t shared_bytes; /* of a block's dynamic shared memory; 1 KiB more is left for its static part */
    int multiprocessors;
};

gpu_limits limits_of(const device *on);

/* On the host, what on_turing() is in a kernel. */
inline bool is_turing(const device *on) {
    return gpu_is_turing(on->settings.capability);
}

/* The half of the workspace that is not cuBLASLt's. It is free again after each kernel of the table. */
template <class T> T *scratch(const device *on) {
    return reinterpret_cast<T *>(reinterpret_cast<char *>(on->workspace) + GPU_LIBRARY_BYTES);
}
constexpr int64_t SCRATCH_BYTES = GPU_WORKSPACE_BYTES - GPU_LIBRARY_BYTES;

inline void check_cuda(cudaError_t status, const char *call, const char *file, int line) {
    if (status != cudaSuccess)
        die("CUDA: %s (at %s:%d, %s)", cudaGetErrorString(status), file, line, call);
}
#define CUDA(call) cuda_plugin::check_cuda(call, #call, __FILE__, __LINE__)

#define KERNEL(name) void cuda_##name(device *on, const name##_args *args)
#define DECLARE(name) KERNEL(name);
KERNELS(DECLARE)
#undef DECLARE

/* Our own attention kernels; cuda_attention tries cuDNN's first. Neither looks at sinks: the last two follow them. */
void tiled_attention(device *on, const attention_args *args);
void tiled_attention_grad(device *on, const attention_grad_args *args);
void add_sinks(device *on, const attention_args *args);
void add_sinks_grad(device *on, const attention_grad_args *args);

} // namespace cuda_plugin
