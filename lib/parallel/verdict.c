#include "parallel/verdict.h"

#include <math.h>

step_verdict verdict_decide(step_summary total, step_votes votes, double square_sum, double clip) {
    const double norm = sqrt(square_sum) / total.targets;
    const bool apply = total.targets > 0 && isfinite(norm) && isfinite(total.loss);
    const double kept = clip > 0 ? fmin(1, clip / (norm + 1e-6)) : 1; /* as PyTorch's clip_grad_norm_ */
    return (step_verdict){.total = total,
                          .votes = votes,
                          .apply = apply,
                          .scale = apply ? kept / total.targets : 0,
                          .grad_norm = norm,
                          .square_sum = square_sum};
}
