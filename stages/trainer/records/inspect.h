/* Statistics of each tensor and of its gradient, for `inspect` records. */
#pragma once

#include "nn/store/parameters.h"
#include "parallel/process_group.h"

/* Before the update, on each rank of `everyone`. `gradient` is the averager's, flat and on the device, or NULL for
 * the store's own; it is summed over `targets`. Frozen tensors have no gradient, and are read only once: *frozen, which
 * starts as NULL, keeps their figures. */
json_t *inspect_tensors(const parameter_store *store, process_group *everyone, const float *gradient, double targets,
                        json_t **frozen);
