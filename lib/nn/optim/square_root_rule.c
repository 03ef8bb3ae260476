#include "nn/optim/square_root_rule.h"

#include <math.h>

bool square_root_rule_apply(int64_t batch, int64_t base_batch, optimizer_settings *optimizer,
                            schedule_settings *schedule, error *err) {
    if (batch == base_batch) /* scaling by 1 could still change a setting's last bit */
        return true;
    schedule->lr *= sqrt((double)batch / (double)base_batch);
    for (const optimizer_rule *rule = optimizer_rule_of(optimizer); rule; rule = rule->for_other_roles)
        if (rule->scale_to_batch &&
            !rule->scale_to_batch(optimizer_rule_settings(optimizer, rule), batch, base_batch, err))
            return false;
    return true;
}
