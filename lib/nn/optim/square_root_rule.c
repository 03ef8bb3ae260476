#include "nn/optim/square_root_rule.h"

#include <math.h>

/* Betas are typed in decimals, so one that lands on the limit may miss it in its last bits. */
static const double LEAST_BETA = 0.05, SLACK = 1e-9;

bool square_root_rule_apply(int64_t batch, int64_t base_batch, optimizer_settings *optimizer,
                            schedule_settings *schedule, error *err) {
    if (batch == base_batch) /* 1 - (1 - beta) need not be beta */
        return true;
    const double k = (double)batch / (double)base_batch;
    schedule->lr *= sqrt(k);
    if (optimizer->kind == OPTIMIZER_SGD)
        return true;
    double *betas = optimizer->betas.items;
    const double lowest = fmin(betas[0], betas[1]), most_k = fmax(1, (1 - LEAST_BETA + SLACK) / (1 - lowest));
    if (k > most_k)
        return fail_key(
            err, "base_batch",
            "a batch of %" PRId64 " is %g times %" PRId64 ", so the square-root rule would take the beta %g to %g, "
            "and below %g AdamW keeps next to no average; use a batch of at most %.0f, or tune for a larger base_batch",
            batch, k, base_batch, lowest, round((1 - k * (1 - lowest)) * 1e6) / 1e6 + 0.0, LEAST_BETA,
            floor(most_k * (double)base_batch));
    optimizer->epsilon /= sqrt(k);
    for (int i = 0; i < 2; i++)
        betas[i] = 1 - k * (1 - betas[i]);
    return true;
}
