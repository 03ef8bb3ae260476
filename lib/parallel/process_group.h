/* The collectives of a fixed set of processes, its ranks: all-reduce, all-gather and reduce-scatter.
 *
 * All ranks make the same calls, with the same sizes, in the same order, and all get the same bits. The bytes go
 * through a few slots of shared memory or over a bridge between hosts, where sums are formed in rank order, or between
 * GPUs by NCCL. On a counting device nothing moves. If a rank dies, the supervisor ends the others, so no call fails.
 *
 * NULL is the process group of one. Pointers are device memory, and a call takes its turn on STREAM_MAIN unless it
 * names another. No call may be recorded in a graph. */
#pragma once

#include "compute/device.h"

typedef struct process_group process_group;
typedef struct bridge bridge;

typedef struct {
    int rank, size;
    /* process_group_shared_bytes of zeros, aligned to 64, that all ranks map; NULL for a counting device. A test maps
     * it with MAP_SHARED | MAP_ANONYMOUS and forks. */
    void *shared;
    /* Called a few times a second during a long wait, with the rank that is late, and with -1 when that ends or the
     * wait is for NCCL. It may be NULL. */
    void (*attend)(void *context, int awaited);
    void *context;
    bridge *bridge; /* in place of `shared`, for one rank on each host; it is borrowed */
} process_group_settings;

int64_t process_group_shared_bytes(int size);

/* Waits for nobody. Returns NULL for a size of 1. */
process_group *process_group_new(device *on, process_group_settings settings);
/* A group over all hosts: `near` is this host's group, and `far` joins the ranks that have the same place in theirs.
 * Both are borrowed. Local rank n of host h gets the rank n x hosts + h, so each byte crosses between two hosts once.
 * This group's reduce_scatter overwrites `all`. */
process_group *process_group_nest(process_group *near, process_group *far);
/* From now on NCCL moves what lies on the device. All ranks call it, after nccl_find. */
bool process_group_use_nccl(process_group *self, bool shares_gpu, error *err);
void process_group_free(process_group *self);

int process_group_rank(const process_group *self);
int process_group_size(const process_group *self);
/* The time that the host has waited for others, in all. */
double process_group_waited_seconds(const process_group *self);

/* In place. */
void all_reduce_activations(process_group *self, activation *x, int64_t count);
void all_reduce_floats(process_group *self, float *x, int64_t count);

/* all[size, bytes] gets each rank's `own`, which may be its place in `all`; `bytes` is even. Not for the process
 * group of one. */
void all_gather(process_group *self, device_stream stream, const void *own, void *all, int64_t bytes);
/* own[count] gets the sum of this rank's row of each rank's all[size, count], and may be that row. Not for the
 * process group of one. */
void reduce_scatter(process_group *self, device_stream stream, const float *all, float *own, int64_t count);

/* Once all ranks are known to have made their calls: waits for what NCCL has queued, and ends the process if that
 * fails or takes minutes. */
void process_group_wait(process_group *self);

/* The same as all_gather, at once and in host memory. With a counting device, the others say what this one says. */
void all_gather_host(process_group *self, const void *own, void *all, int64_t bytes);
