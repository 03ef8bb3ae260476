/* What the CUDA plug-in keeps for an open device. */
#pragma once

#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "compute/cuda/common.h"

struct fused_library;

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
    bool unsettled; /* something had to wait for the device and will again, which a graph cannot */

    std::mutex lock; /* over the uploads, the pinned ranges and the notices */
    std::vector<upload_slot> uploads;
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

void add_notice(const device *on, const std::string &text);

matmul_plans *matmul_plans_new();
void matmul_plans_free(matmul_plans *plans);
std::string matmul_library();

/* NULL if it cannot be used, and then *absence says why. */
const fused_library *cudnn_plug_in(std::string *absence);
void fused_plans_free(fused_plans *plans);
void fused_describe(device *on, gpu_facts *facts, std::string *library);

void convolution_plans_free(convolution_plans *plans);
/* Adds its plans to the counts. */
void convolution_describe(const device *on, gpu_facts *facts);

} // namespace cuda_plugin
