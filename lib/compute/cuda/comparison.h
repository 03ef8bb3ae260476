/* Holding a result of cuDNN's against that of our own kernel, on the host. */
#pragma once

#include <vector>

#include "compute/cuda/common.h"

namespace cuda_plugin {

/* Of some elements. */
struct discrepancy {
    double size = 0, error = 0; /* sums of squares */
    int64_t count = 0;
    /* These elements are left out of the sums. */
    bool ours_overflowed = false, theirs_overflowed = false, unwritten = false;

    void operator+=(const discrepancy &more);
};

/* `theirs` is of the type `type`. */
discrepancy measure_discrepancy(dtype our_type, const void *ours, dtype type, const void *theirs, int64_t count);

/* INCONCLUSIVE results agree as far as they go, but are too small or too large for the type to show much. */
enum class finding { SAME, INCONCLUSIVE, DIFFERENT };

/* Part by part, so that one wrong part is not lost in the rest. The parts cover the result once. */
finding judge_parts(dtype type, const std::vector<discrepancy> &parts);

/* A copy on the host, when all that is queued has run. */
std::vector<char> fetch_bytes(const device *on, const void *array, int64_t bytes);
/* Fills it with a NaN that no GPU makes, so that what the library leaves unwritten shows. */
void spoil_bytes(const device *on, void *array, int64_t bytes);

} // namespace cuda_plugin
