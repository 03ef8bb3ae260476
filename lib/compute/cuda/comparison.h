/* Holding a result of cuDNN's against that of our own kernel, on the host. */
#pragma once

#include <vector>

#include "compute/cuda/common.h"

namespace cuda_plugin {

/* Of some elements. */
struct discrepancy {
    double size = 0, error = 0; /* sums of squares */
    int64_t count = 0;
    bool overflowed = false; /* in some, which are left out */
    bool unwritten = false;  /* or not finite without cause */

    void operator+=(const discrepancy &more);
};

/* `theirs` is of the type `type`. */
discrepancy measure_discrepancy(dtype our_type, const void *ours, dtype type, const void *theirs, int64_t count);

/* INCONCLUSIVE results agree as far as they go, but are too small or too large for the type to show much. */
enum class finding { SAME, INCONCLUSIVE, DIFFERENT };

/* Part by part, so that one wrong part is not lost in the rest. The parts cover the result once. */
finding judge_parts(dtype type, const std::vector<discrepancy> &parts);

/* How far a library's plan is trusted. While it agrees, cuDNN's result is the one that is used, trusted or not: a
 * resumed run starts to compare afresh, and must get the same bits. */
struct plan_trust {
    int inconclusive = 0;
    bool trusted = false;

    /* For any finding but DIFFERENT. */
    void note(const device *on, finding found);
};

/* A copy on the host, when all that is queued has run. */
std::vector<char> fetch_bytes(const device *on, const void *array, int64_t bytes);
/* Fills it with a NaN that no GPU makes, so that what the library leaves unwritten shows. */
void spoil_bytes(const device *on, void *array, int64_t bytes);

} // namespace cuda_plugin
