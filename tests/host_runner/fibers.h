/* The host runner compiles the unchanged sources of lib/compute/cuda with g++, against the stand-ins in this folder,
 * and runs them on the CPU. It checks logic. It says nothing about speed, cuDNN, NCCL, or what a driver does.
 *
 * Each CUDA thread is a fiber. A warp runs until it reaches a barrier before the next one starts, and the order of the
 * warps changes from block to block, so a missing barrier gives a wrong result. */
#pragma once

#include <cstddef>
#include <functional>

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned across = 1, unsigned down = 1, unsigned deep = 1) : x(across), y(down), z(deep) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace host_runner {

constexpr int LANES = 32;

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()> &thread);

/* How often a thread has been resumed, which stands for the time that kernels take. */
unsigned long threads_resumed();

/* Inside a kernel. */
extern bool is_turing; /* the GPU that runs it */
void block_barrier();
/* Waits for the whole warp. `combine` is then called once, with each lane's `own`. */
void warp_collective(void *own, void (*combine)(void *const *of_lanes));
char *dynamic_shared();
/* The destination holds NaN until this thread finishes its copies. */
void start_copy(void *to, const void *from, size_t bytes);
void finish_copies();
void end_copy_group();
void finish_copy_groups(int left);
/* The destination holds NaN until this block has passed a barrier and published a count, and another has awaited that
 * count and passed a barrier. Blocks run one after another, so a count that is not there yet would never come. */
void store_handed_pair(float *to, float low, float high);
void publish_count(int *counter, int count);
void await_count(const int *counter, int count);

/* The stand-in for NCCL is a plug-in of its own. */
#define RUNNER_EXPORT __attribute__((visibility("default")))

[[noreturn]] RUNNER_EXPORT void misuse(const char *what);

} // namespace host_runner
