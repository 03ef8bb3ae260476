/* Batch norm's running statistics: a *tracked* group of the store. It is saved and hashed as weights are, but has no
 * gradient, and is whole on every device. A step's passes advance a copy of it, which only an applied update adopts; so
 * a step that is skipped or done again leaves no trace. All of these do nothing for a store without such a group. */
#pragma once

#include "nn/store/parameters.h"
#include "parallel/process_group.h"

/* The store's one tracked group, which is added at the first call. It holds vectors only. */
parameter_group *tracking_group(parameter_store *store);

/* Before a step's first pass. */
void tracking_begin(const parameter_store *store);
/* After its last, on all replicas: each copy becomes the mean of all, weighted by the rows that made them. */
void tracking_pool(const parameter_store *store, process_group *replicas, int64_t rows);
void tracking_adopt(const parameter_store *store);
