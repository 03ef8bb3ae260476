/* Adding arrays in a fixed order: the gradients of one host's replicas, or the hosts' parts of a piece. */
#pragma once

#include "compute/device.h"

/* out = parts[0] + parts[1] + ..., in that order; adds the result's squares to *square_sum, unless that is NULL, while
 * it is in cache. */
void reduce_in_order(device *host, const float *const *parts, int part_count, int64_t count, float *out,
                     double *square_sum);
