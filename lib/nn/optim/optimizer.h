/* The optimizer: the chosen rule of nn/optim/rule.h, applied to a parameter store. */
#pragma once

#include "nn/optim/rule.h"

enum { MOST_RULES = 8, MOST_RULE_SETTINGS_BYTES = 64 };

/* Zeroed, it names the default rule, which is enough for a memory plan. */
typedef struct {
    int rule; /* an index into optimizer_rules */
    double weight_decay, clip;
    double outer_lr, outer_momentum;                                      /* DiLoCo's; else 0 */
    _Alignas(double) char of_rules[MOST_RULES][MOST_RULE_SETTINGS_BYTES]; /* what each rule's options fill */
} optimizer_settings;

/* ---- optimizer_settings.c ---- */

/* The common rows and those of all rules, as one table that fills an optimizer_settings. */
const option *optimizer_options(void);
/* Also refuses an option of a rule that is not in use. */
bool optimizer_check(const optimizer_settings *settings, error *err);
/* For a layout that cuts matrices into shards. */
bool optimizer_check_sharded(const optimizer_settings *settings, error *err);
/* The changed options that the chosen rule has no use for, and that optimizer_check lets pass. */
text_list optimizer_idle_keys(const optimizer_settings *settings);

static inline const optimizer_rule *optimizer_rule_of(const optimizer_settings *settings) {
    return optimizer_rules[settings->rule];
}

/* The struct that a rule's options have filled. */
void *optimizer_rule_settings(const optimizer_settings *settings, const optimizer_rule *rule);
/* The default learning rate, given the one that AdamW would get. */
double optimizer_usual_rate(const optimizer_settings *settings, double adamw_rate);

/* ---- optimizer.c ---- */

/* Gives each flat buffer that trains the state slots of its rule, and that of DiLoCo's outer step. */
void optimizer_allocate(const optimizer_settings *settings, parameter_store *store);

typedef struct {
    double lr;
    double gradient_scale;
    int64_t number;        /* of this update, from 1 */
    const float *gradient; /* flat, summed over replicas; NULL for the store's own */
    bool is_outer;         /* DiLoCo's Nesterov step, for which the gradient is the change of a round */
} optimizer_step;

/* Updates what this rank holds of a group, on its owner device, and clears the store's gradient in the same pass. */
void optimizer_update(const optimizer_settings *settings, const parameter_store *store, parameter_group *group,
                      const optimizer_step *step);
