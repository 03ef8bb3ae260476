/* What the CUDA plug-in keeps for an open device. */
#pragma once

#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "compute/cuda/common.h"

namespace cuda_plugin {

struct matmul_plans;
struct fused_plans;
struct convolution_plans;

/* On its way to the device, data passes through pinned memory and a side stream, so that neither side waits. */
struct upload_slot {
    char *pinned, *landing;
    cudaEvent_t landed, free;
};

struct state {
    cudaDeviceProp properties;
    cudaStream_t streams[STREAM_COUNT], upload_stream;
    cudaEvent_t orderings[STREAM_COUNT];
    matmul_plans *matmuls;
    fused_plans *fused;
    convolution_plans *convolutions;
    bool unsettled;      /* something had to wait for the device and will again, which a graph cannot */
    bool recording;      /* a graph */
    int64_t check_round; /* how often the libraries' plans have been asked to prove themselves again */

    std::mutex lock; /* over the uploads, the pinned ranges and the notices */
    std::vector<upload_slot> uploads;
    std::vector<void *> upload_blocks; /* pinned */
    size_t next_upload;
    std::vector<void *> pinned;
    std::deque<std::string> notices;
    bool pinning_refused;

    std::vector<void *> blocks;
    std::vector<cudaEvent_t> events, spare_events;
    std::vector<cudaGraphExec_t> graphs;
};

inline state &state_of(const device *on) {
    return *static_cast<state *>(on->gpu_state);
}

/* Why a library does not serve a call. Without a cure, there is none to speak of. */
struct obstacle {
    slow_kind kind = SLOW_BY_SETTING;
    std::string cause;
    const char *cure = nullptr;
};

/* Counts a call of our own kernel, once it has been queued: as `fallback` if the library was at fault. */
void note_own_call(device *on, kernel_path own, kernel_path fallback, const obstacle &met);
std::string library_version(size_t number);

matmul_plans *matmul_plans_new();
void matmul_plans_free(matmul_plans *plans);
std::string matmul_library();

void fused_plans_free(fused_plans *plans);
std::string fused_describe(device *on);

void convolution_plans_free(convolution_plans *plans);

} // namespace cuda_plugin
