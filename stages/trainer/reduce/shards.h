/* Under ZeRO, offload or tensor parallelism each rank ends up with a *shard* of its host's summed gradient, in its
 * flat buffers' state slots. With several hosts, that is summed further with the same rank's shard on the others: by
 * NCCL, or by the averagers, through a copy in this rank's segment. */
#pragma once

#include "parallel/nccl.h"
#include "stages/trainer/loop/engine.h"
#include "stages/trainer/startup/layout.h"

typedef struct {
    engine *engine;
    averager_client *averager_client; /* NULL if NCCL sums */
    /* Replicas that hold the same leave the sending to the first. */
    bool sends;
    int64_t count, place, extent; /* in floats: the shard, where its sum lies in the averager's segment, and that */
    VECTOR(const parameter_group *) order; /* in which backward finishes them */
    size_t sent;                           /* of those */
    int64_t sent_count;
} shards;

/* Lists the groups; and given an averager, sizes the segment, for which it waits for this host's other trainers. */
bool shards_prepare(shards *self, engine *of, layout *laid_out, averager_client *averager, error *err);

/* For a CPU's gradient_listener: sends what this host has finished summing, now that backward is done with `group`. */
void shards_send_before(shards *self, int64_t step, const parameter_group *group);
/* Once the state slots hold this host's sums. */
void shards_send_rest(shards *self, int64_t step);
/* Once the averager has answered a question that followed them. */
void shards_take_sums(shards *self);

/* Instead of the last three: queues the sums on STREAM_REDUCE. */
bool shards_queue_sums(const shards *self, nccl_group *like_ranks, error *err);
