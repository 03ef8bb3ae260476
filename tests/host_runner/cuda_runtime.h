/* Stands in for the part of CUDA's language and runtime that the plug-in uses. See fibers.h and runtime.cpp. */
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <tuple>

#include "fibers.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

/* ---- In kernels ---- */

inline void __syncthreads() {
    host_runner::block_barrier();
}

namespace host_runner {

template <class T> T shuffle(T value, unsigned source) {
    struct slot {
        T given, taken;
        unsigned source;
    } own = {value, value, source};
    warp_collective(&own, [](void *const *lanes) {
        for (int lane = 0; lane < LANES; lane++) {
            auto *each = static_cast<slot *>(lanes[lane]);
            each->taken = static_cast<slot *>(lanes[each->source])->given;
        }
    });
    return own.taken;
}

inline unsigned own_lane() {
    return (threadIdx.y * blockDim.x + threadIdx.x) % LANES;
}

} // namespace host_runner

template <class T> T __shfl_xor_sync(unsigned, T value, unsigned distance) {
    return host_runner::shuffle(value, host_runner::own_lane() ^ distance);
}

template <class T> T __shfl_sync(unsigned, T value, unsigned source, unsigned width) {
    return host_runner::shuffle(value, host_runner::own_lane() / width * width + source % width);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    unsigned own = vote;
    host_runner::warp_collective(&own, [](void *const *lanes) {
        unsigned votes = 0;
        for (int lane = 0; lane < host_runner::LANES; lane++)
            votes |= *static_cast<unsigned *>(lanes[lane]) << lane;
        for (int lane = 0; lane < host_runner::LANES; lane++)
            *static_cast<unsigned *>(lanes[lane]) = votes;
    });
    return own;
}

/* clang-format off */
inline int __popc(unsigned a) { return __builtin_popcount(a); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int atomicAdd(int *to, int more) { return (*to += more) - more; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float a) { return sqrtf(a); }
inline float __fdividef(float a, float b) { return a / b; }
inline uint32_t __float_as_uint(float a) { return __builtin_bit_cast(uint32_t, a); }
/* clang-format on */
#define __expf expf

/* ---- On the host ---- */

#define CUDART_VERSION 0

enum cudaError_t {
    cudaSuccess,
    cudaErrorInvalidValue,
    cudaErrorMemoryAllocation,
    cudaErrorInsufficientDriver,
    cudaErrorNoDevice,
    cudaErrorNotReady,
    cudaErrorStreamCaptureUnsupported
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
constexpr unsigned cudaEventDefault = 0, cudaEventBlockingSync = 1, cudaEventDisableTiming = 2;
constexpr unsigned cudaHostAllocDefault = 0, cudaHostRegisterDefault = 0, cudaHostRegisterReadOnly = 8;
constexpr unsigned cudaStreamNonBlocking = 1, cudaDeviceScheduleBlockingSync = 4;

using cudaStream_t = struct runner_stream *;
using cudaEvent_t = struct runner_event *;
using cudaGraph_t = struct runner_graph *;
using cudaGraphExec_t = struct runner_graph *;

struct cudaDeviceProp {
    char name[256];
    int major, minor;
    size_t sharedMemPerBlockOptin;
    int multiProcessorCount;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
};

const char *cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetLastError();
cudaError_t cudaDriverGetVersion(int *version);
cudaError_t cudaRuntimeGetVersion(int *version);
cudaError_t cudaGetDeviceCount(int *count);
RUNNER_EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int ordinal);
cudaError_t cudaSetDevice(int ordinal);
cudaError_t cudaSetDeviceFlags(unsigned flags);
cudaError_t cudaDeviceSynchronize();

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes);
cudaError_t cudaMalloc(void **block, size_t bytes);
cudaError_t cudaFree(void *block);
cudaError_t cudaHostAlloc(void **host, size_t bytes, unsigned flags);
cudaError_t cudaFreeHost(void *host);
cudaError_t cudaHostRegister(void *host, size_t bytes, unsigned flags);
cudaError_t cudaHostUnregister(void *host);
cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream);

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest);
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t from, cudaEvent_t to);

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long flags);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable);
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream);

namespace host_runner {

RUNNER_EXPORT void enqueue(cudaStream_t stream, std::function<void()> work);
RUNNER_EXPORT bool is_device_memory(const void *start, size_t bytes);
cudaError_t allow_shared_bytes(const void *kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, const std::function<void()> &thread);

} // namespace host_runner

template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel *kernel, cudaFuncAttribute, int bytes) {
    return host_runner::allow_shared_bytes(reinterpret_cast<const void *>(kernel), bytes);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
    return host_runner::launch(*config, reinterpret_cast<const void *>(kernel), [=] { kernel(arguments...); });
}
