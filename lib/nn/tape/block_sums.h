/* What blocks add to a step beside the objective: losses of their own, other named sums, and tables of counts.
 *
 * A layer declares its places while the model is built. In a pass, its kernels add to them on the device, unless the
 * tape has no `sums`, as in generation, or is `repeating`. The step adds them up over all passes and replicas, and its
 * record gets each named sum divided by the step's targets.
 *
 * A loss is such a sum whose op also records a gradient, multiplied by the tape's gradient_scale. For the layout not to
 * change it, take it record by record, and let each record count as much as its targets do. */
#pragma once

#include "compute/device.h"
#include "parallel/named_sums.h"

enum { MOST_BLOCK_SUMS = 8 };

/* Empty when zeroed. */
typedef struct block_sums {
    metric metrics[MOST_BLOCK_SUMS + 1]; /* one for each sum, and a zeroed one */
    int sum_count;
    int64_t count_total, token_bytes;
    /* From block_sums_open on. */
    int64_t tokens;
    float *sums;
    int32_t *counts;
    char *scratch;
    int32_t *host_counts; /* as of the last block_sums_collect */
} block_sums;

/* Each returns a place. The name must outlive the model, and is also the field of the records. */
int block_sums_declare(block_sums *self, const char *name);
int64_t block_sums_declare_counts(block_sums *self, int64_t count);
/* Memory that lasts through a whole pass, whatever is recomputed. `token_bytes` is a multiple of 4. */
int64_t block_sums_declare_scratch(block_sums *self, int64_t token_bytes);

static inline void *block_sums_scratch(const block_sums *self, int64_t place) {
    return self->scratch + place * self->tokens;
}

/* Allocates for passes of up to `tokens`. Returns NULL if nothing was declared, and else `self`, for the tape. */
block_sums *block_sums_open(block_sums *self, device *on, int64_t tokens);
void block_sums_free(block_sums *self);

/* These two go around a batch's passes. `self` may be NULL. The second waits for the device. */
void block_sums_clear(const block_sums *self, device *on);
void block_sums_collect(const block_sums *self, device *on, named_sums *total);
