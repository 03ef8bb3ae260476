/* AdamW and SGD, with PyTorch's formulas. Weight decay spares vectors. */
#pragma once

#include "base/options.h"
#include "nn/store/parameters.h"

enum { OPTIMIZER_ADAMW, OPTIMIZER_SGD };

typedef struct {
    int kind;
    number_list betas;
    double epsilon, momentum, weight_decay, clip;
    bool nesterov;
    double outer_lr, outer_momentum; /* DiLoCo's; else 0 */
} optimizer_settings;

extern const option optimizer_options[];
bool optimizer_check(const optimizer_settings *settings, error *err);
/* Whether betas or eps were changed although SGD has no use for them. */
bool optimizer_has_idle_settings(const optimizer_settings *settings);

/* What PyTorch calls the state that this optimizer keeps in a state slot; NULL if it keeps none there. */
const char *optimizer_state_slot_name(const optimizer_settings *settings, state_slot which);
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
