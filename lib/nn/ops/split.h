/* Tensor parallelism, for the ops that meet a split parameter.
 *
 * Between blocks, and around attention and the MLP, every rank of the tensor-parallel group holds the same activations
 * and the same gradients. Two sums keep it so: a layer whose inputs are split sums its outputs forward, and one whose
 * outputs are split sums its input's gradient backward. */
#pragma once

#include "nn/store/parameters.h"
#include "nn/tape/tape.h"
#include "parallel/process_group.h"

static inline bool is_split(const parameter *p) {
    return p->split.axis != SPLIT_NONE;
}

/* The ranks that hold the pieces of `p`; the process group of one if it is not split. */
static inline process_group *split_process_group(const tape *t, const parameter *p) {
    CHECK(!is_split(p) || t->tensor_group);
    return is_split(p) ? t->tensor_group : NULL;
}

static inline parallel_rank split_place(const tape *t, const parameter *p) {
    return (parallel_rank){process_group_rank(split_process_group(t, p)),
                           process_group_size(split_process_group(t, p))};
}

/* This rank's rows of a table with one view. */
static inline held_range split_rows(const tape *t, const parameter *table) {
    return (held_range){(int32_t)rank_first(split_place(t, table), table->whole_rows), (int32_t)table->rows};
}

/* These two go around an op that adds only this rank's term to the gradient of a replicated parameter. Rank 0 alone
 * keeps what had accumulated, so the sum holds that once. */
static inline void partial_gradient_begin(const tape *t, const parameter *p) {
    if (process_group_rank(t->tensor_group) > 0 && parameter_trains(p))
        device_zero(t->device, parameter_gradient(p), parameter_elements(p) * (int64_t)sizeof(float));
}

static inline void partial_gradient_end(const tape *t, const parameter *p) {
    if (parameter_trains(p))
        all_reduce_floats(t->tensor_group, parameter_gradient(p), parameter_elements(p));
}
