/* What ZeRO and offload move, and when.
 *
 * A pass *visits* each block on the way forward, and again on the way back. What a block's groups stream lies in a
 * *window* on the device for the length of a visit: the weights are fetched from the host and gathered from the other
 * replicas before it, and the gradient is summed into its owners' planes after it. A GPU does both on STREAM_REDUCE,
 * while the blocks next to that one compute, so its window holds two blocks. The CPU's holds one.
 *
 * A gradient that does not stream is summed once, when a step's last pass is done with it. */
#pragma once

#include "nn/tape/span.h"
#include "parallel/team.h"

/* `replicas` is NULL if they do not sum among themselves. Returns NULL if nothing will ever move; all other functions
 * take that. */
traffic *traffic_new(parameter_store *store, const span *blocks, team *replicas, bool trains);
void traffic_free(traffic *self);

/* Whether this is the batch's last pass, given whether this replica `has_more` rows for another. Where the replicas
 * exchange something in every pass, they all go on until none has. */
bool traffic_begin_pass(traffic *self, bool trains, bool has_more);
/* Whether that pass will do anything but launch kernels. */
bool traffic_is_busy(const traffic *self);
/* Brings what the block needs, and sends off what the last one made. */
void traffic_visit(traffic *self, size_t index, bool backward);
/* After a last pass that trains, PLANE_GRADIENT holds the sum over the replicas once STREAM_MAIN has been waited for.
 */
void traffic_end_pass(traffic *self);

/* Takes a group's new weights from their keepers to wherever the ops will look for them. */
void traffic_spread(traffic *self, parameter_group *group);
/* After the last group. */
void traffic_end_spread(traffic *self);
