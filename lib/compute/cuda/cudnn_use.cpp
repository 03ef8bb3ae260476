#include "compute/cuda/cudnn_use.h"

#include <unistd.h>

#include <cstdio>

#include "base/suspect.h"

namespace cuda_plugin {

obstacle cudnn_is_missing(const char *cause) {
    return {SLOW_DECLINED, std::string("cuDNN cannot be used: ") + cause,
            "install cuDNN 9.18.1 or later, by pip or conda; `gradpipe doctor` shows which libraries are found"};
}

obstacle cudnn_plan_failed(slow_kind kind, const std::string &name, const char *cause) {
    return {kind,
            (kind == SLOW_WRONG ? "cuDNN's plan for " + name + " is wrong: " : "cuDNN declines " + name + ": ") + cause,
            "try a newer cuDNN, and report it with the file that gpu-check writes"};
}

const fused_library *cudnn_plug_in(obstacle *absence) {
    error err;
    const void *table = nullptr;
    if (plugin_feature_is_off("cudnn"))
        *absence = {SLOW_BY_SETTING, "GRADPIPE_CUDA_OFF names cudnn", "unset GRADPIPE_CUDA_OFF"};
    else if (!plugin_load("cudnn", &table, &err))
        *absence = cudnn_is_missing(err.text);
    return static_cast<const fused_library *>(table);
}

bool plan_trust::serves_unchecked() const {
    constexpr int ENOUGH = 64; /* or a run whose gradients are always tiny would do everything twice */
    return proven || inconclusive >= ENOUGH;
}

bool plan_trust::needs_check(const device *on, bool differ_by_batch) const {
    const state &gpu = state_of(on);
    return !serves_unchecked() || ((differ_by_batch || !proven) && checked_round < gpu.check_round && !gpu.recording);
}

void plan_trust::note_agreement(const device *on, finding found) {
    proven |= found == finding::SAME;
    inconclusive += found == finding::INCONCLUSIVE;
    checked_round = state_of(on).check_round;
    state_of(on).unsettled |= !serves_unchecked();
}

obstacle plan_trust::note_difference(const std::string &name, const char *cause) const {
    obstacle found = cudnn_plan_failed(SLOW_WRONG, name, cause);
    if (!serves_unchecked())
        return found;
    fprintf(
        stderr,
        "%s. It has been in use, so earlier steps may be wrong too: train afresh with GRADPIPE_CUDA_OFF=cudnn, or %s\n",
        found.cause.c_str(), found.cure);
    _exit(EXIT_RESULTS_SUSPECT);
}

} // namespace cuda_plugin
