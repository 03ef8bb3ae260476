/* The square-root rule (Malladi et al., 2022): optimizer settings that were tuned at one batch, carried to another. */
#pragma once

#include "nn/optim/optimizer.h"
#include "nn/optim/schedule.h"

/* Multiplies lr by sqrt(batch / base_batch). The update rule then scales its own settings, and may refuse the batch. */
bool square_root_rule_apply(int64_t batch, int64_t base_batch, optimizer_settings *optimizer,
                            schedule_settings *schedule, error *err);
