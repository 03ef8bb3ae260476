/* Statistics of each tensor and of its gradient, for `inspect` records. */
#pragma once

#include "nn/parameters.h"

/* Before the update. `gradient` is flat, on the device, and summed over `targets`. Frozen tensors have no gradient, and
 * are read only once: *frozen, which starts as NULL, keeps their figures. */
json_t *inspect_tensors(const parameter_store *store, const float *gradient, double targets, json_t **frozen);
