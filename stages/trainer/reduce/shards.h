/* Under ZeRO, offload or tensor parallelism each rank ends up with a *shard* of its host's summed gradient, in its
 * flat buffers' state slots. With several hosts, that shard is all-reduced with the same rank's shard on the others: by
 * NCCL, or by the averagers, through a copy in this rank's segment. */
#pragma once

#include "parallel/nccl.h"
#include "stages/trainer/loop/engine.h"
#include "stages/trainer/startup/layout.h"

typedef struct {
    engine *engine;
    averager_client *averager_client; /* NULL if NCCL sums */
    /* Where several replicas hold the same shard, only the first sends it. */
    bool sends;
    int64_t count, place, extent; /* in floats: its size; its place in the averager's segment; the segment's size */
    VECTOR(const parameter_group *) order; /* in which backward finishes them */
    size_t sent;                           /* of those */
    int64_t sent_count;
} shards;

/* Lists the groups. Given an averager, it also sizes the segment, which waits for this host's other trainers. */
bool shards_prepare(shards *self, engine *of, layout *laid_out, averager_client *averager, error *err);

/* For a CPU's gradient_listener: sends what this host has finished summing, now that backward is done with `group`. */
void shards_send_before(shards *self, int64_t step, const parameter_group *group);
/* Sends the remaining groups, once the state slots hold this host's sums. */
void shards_send_rest(shards *self, int64_t step);
/* Copies the sums over all hosts into the state slots, once the averager has answered a later question. */
void shards_take_sums(shards *self);

/* With NCCL, in place of the last three: queues the all-reduces on STREAM_REDUCE. */
bool shards_queue_sums(const shards *self, nccl_group *same_ranks, error *err);
