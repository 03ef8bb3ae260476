/* What attention and convolutions share in their use of cuDNN: loading its plug-in, the reasons why it does not serve,
 * and how far one of its plans is trusted. */
#pragma once

#include "compute/cuda/comparison.h"
#include "compute/cuda/state.h"

struct fused_library;

namespace cuda_plugin {

/* NULL if it cannot be used, and then *absence says why. */
const fused_library *cudnn_plug_in(obstacle *absence);
obstacle cudnn_is_missing(const char *cause);
obstacle cudnn_plan_failed(slow_kind kind, const std::string &name, const char *cause);

/* While a plan agrees with our kernel, cuDNN's result is the one that is used, also where the comparison shows little:
 * a resumed run starts to compare afresh, and must get the same bits. */
class plan_trust {
  public:
    /* Until a comparison is conclusive, each call is compared, for a while; then, and for a plan whose calls
     * `differ_by_batch`, one call in each round of recheck_plans. */
    bool needs_check(const device *on, bool differ_by_batch) const;
    void note_agreement(const device *on, finding found);
    /* Ends the process if the plan has served unchecked, since those steps may be wrong. */
    obstacle note_difference(const std::string &name, const char *cause) const;

  private:
    bool serves_unchecked() const;

    bool proven = false;
    int inconclusive = 0;
    int64_t checked_round = 0;
};

} // namespace cuda_plugin
