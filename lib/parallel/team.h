/* The collectives of a fixed set of processes, for whatever lies inside a step.
 *
 * All members make the same calls, with the same sizes, in the same order, and all get the same bits. The bytes go
 * through a few slots of shared memory or over a bridge between hosts, where sums are formed in rank order, or between
 * GPUs by NCCL. On a counting device nothing moves. A member that dies ends the others from outside, so no call fails.
 *
 * NULL is the team of one. Pointers are device memory, and a call takes its turn on STREAM_MAIN unless it names
 * another. No call may be recorded in a graph. */
#pragma once

#include "compute/device.h"

typedef struct team team;
typedef struct bridge bridge;

typedef struct {
    int rank, size;
    /* team_shared_bytes of zeros, aligned to 64, that all members map; NULL for a counting device. A test maps it with
     * MAP_SHARED | MAP_ANONYMOUS and forks. */
    void *shared;
    /* Called a few times a second during a long wait, with the member that is late, and with -1 when that ends or the
     * wait is for NCCL. It may be NULL. */
    void (*attend)(void *context, int awaited);
    void *context;
    bridge *bridge; /* in place of `shared`, for one member on each host; it is borrowed */
} team_settings;

int64_t team_shared_bytes(int size);

/* Waits for nobody. Returns NULL for a size of 1. */
team *team_new(device *on, team_settings settings);
/* Of all hosts' `near` teams, whose like ranks are joined by `far`. Both are borrowed. Member n of host h has the rank
 * n x hosts + h, so each byte crosses between two hosts once. Its team_scatter_sums spoils `all`. */
team *team_nest(team *near, team *far);
/* From now on NCCL moves what lies on the device. All members call it, after nccl_find. */
bool team_use_nccl(team *self, bool shares_gpu, error *err);
void team_free(team *self);

int team_rank(const team *self);
int team_size(const team *self);
/* The time that the host has waited for others, in all. */
double team_waited_seconds(const team *self);

/* In place. */
void team_sum_activations(team *self, activation *x, int64_t count);
void team_sum_floats(team *self, float *x, int64_t count);

/* all[size, bytes] gets each member's `own`, which may be its place in `all`; `bytes` is even. Not for the team of
 * one. */
void team_gather(team *self, device_stream stream, const void *own, void *all, int64_t bytes);
/* own[count] gets the sum of this rank's row of each member's all[size, count], and may be that row. Not for the team
 * of one. */
void team_scatter_sums(team *self, device_stream stream, const float *all, float *own, int64_t count);

/* Once all members are known to have made their calls: waits for what NCCL has queued, and ends the process if that
 * fails or takes minutes. */
void team_wait(team *self);

/* The same as team_gather, at once and in host memory. With a counting device, the others say what this one says. */
void team_gather_host(team *self, const void *own, void *all, int64_t bytes);
