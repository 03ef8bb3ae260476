/* The input of a recomputed block, which waits in the host's memory from forward until backward.
 *
 * On a GPU the copies run on a second stream: the input leaves while its own block computes, and returns while the
 * block after it runs backward. */
#pragma once

#include "nn/tape/tape.h"

/* Ready when zeroed. */
typedef struct {
    void *copy; /* pinned, from the first pass on; NULL on a counting device */
    int64_t bytes;
    tensor *away; /* whose values are in the copy alone; or NULL */
    bool returning;
} host_input;

/* Around the block's first run. The second releases x's values, which backward gets again if it `returns`. */
void host_input_begin_store(host_input *self, device *on, const tensor *x);
void host_input_end_store(host_input *self, device *on, tensor *x, bool returns);

/* These two do nothing unless an input is away. After the second, kernels may read it. */
void host_input_prefetch(host_input *self, device *on);
void host_input_await(host_input *self, device *on);

void host_input_free(host_input *self, device *on);
