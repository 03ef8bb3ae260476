/* The square-root rule (Malladi et al., 2022): optimizer settings that were tuned at one batch, carried to another. */
#pragma once

#include "nn/optim/optimizer.h"
#include "nn/optim/schedule.h"

/* With k = batch / base_batch: lr * sqrt(k), and under AdamW eps / sqrt(k) and each beta 1 - k (1 - beta). It refuses a
 * k that takes a beta below 0.05. */
bool square_root_rule_apply(int64_t batch, int64_t base_batch, optimizer_settings *optimizer,
                            schedule_settings *schedule, error *err);
