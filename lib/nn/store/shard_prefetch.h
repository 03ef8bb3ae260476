/* What ZeRO and offload move, and when.
 *
 * A pass *visits* each block on the way forward, and again on the way back. What a block's groups stream lies in a
 * *window* on the device for the length of a visit: the weights are fetched from the host and gathered from the other
 * replicas before it, and the gradient is summed into its owners' SLOT_GRADIENT after it. A GPU does both on
 * STREAM_REDUCE, while the blocks next to that one compute, so its window holds two blocks. The CPU's holds one.
 *
 * A gradient that does not stream is summed once, when a step's last pass is done with it. */
#pragma once

#include "nn/tape/blocks.h"
#include "parallel/process_group.h"

/* `replicas` is NULL if the replicas do not sum among themselves. Returns NULL if nothing will ever move, and the other
 * functions then accept NULL. */
shard_prefetch *shard_prefetch_new(parameter_store *store, const block_list *blocks, process_group *replicas,
                                   bool trains);
void shard_prefetch_free(shard_prefetch *self);

/* Whether this is the batch's last pass, given whether this replica `has_more` rows for another. Where the replicas
 * exchange something in every pass, they all go on until none has. */
bool shard_prefetch_begin_pass(shard_prefetch *self, bool trains, bool has_more);
/* Whether that pass will do anything but launch kernels. */
bool shard_prefetch_is_busy(const shard_prefetch *self);
/* Brings what the block needs, and sends off what the last one made. */
void shard_prefetch_visit(shard_prefetch *self, size_t index, bool backward);
/* After a last pass that trains, SLOT_GRADIENT holds the sum over the replicas once STREAM_MAIN has been waited for.
 */
void shard_prefetch_end_pass(shard_prefetch *self);

/* Takes a group's new weights from its owner device to wherever the ops will look for them. */
void shard_prefetch_publish(shard_prefetch *self, parameter_group *group);
/* After the last group. */
void shard_prefetch_end_publish(shard_prefetch *self);
