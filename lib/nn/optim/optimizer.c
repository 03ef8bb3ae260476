#include "nn/optim/optimizer.h"

#include <math.h>

#define AT(field) OPTION_AT(optimizer_settings, field)
const option optimizer_options[] = {
    {"optimizer", AT(kind), .fallback = "adamw", .choices = "adamw|sgd", .training_only = true,
     .help = "The update rule, with PyTorch's formulas."},
    {"betas", AT(betas), .fallback = "0.9,0.95", .max = 1, .form = "B1,B2", .training_only = true,
     .help = "AdamW's decay rates for the mean and the variance."},
    {"eps", AT(epsilon), .fallback = "1e-8", .min = 1e-30, .training_only = true,
     .help = "Added to AdamW's denominator."},
    {"momentum", AT(momentum), .fallback = "0", .max = 1, .training_only = true, .help = "SGD's momentum."},
    {"nesterov", AT(nesterov), .fallback = "false", .training_only = true,
     .help = "Use Nesterov's form of SGD's momentum."},
    {"weight_decay", AT(weight_decay), .training_only = true,
     .help = "Unless set, 0.1 for full tuning and else 0. Decoupled under AdamW, added to the gradient under SGD. "
             "Tensors of one dimension are spared."},
    {"clip", AT(clip), .fallback = "1", .training_only = true,
     .help = "The greatest global norm of the gradient; 0 is no limit."},
    {0},
};

bool optimizer_check(const optimizer_settings *settings, error *err) {
    if (settings->betas.items[0] == 1 || settings->betas.items[1] == 1)
        return fail_key(err, "betas", "each must be below 1");
    if (settings->kind == OPTIMIZER_ADAMW && (settings->momentum != 0 || settings->nesterov))
        return fail_key(err, settings->nesterov ? "nesterov" : "momentum",
                        "belongs to optimizer = sgd; AdamW has betas");
    if (settings->nesterov && settings->momentum == 0)
        return fail_key(err, "nesterov", "needs a momentum above 0");
    return true;
}

bool optimizer_has_idle_settings(const optimizer_settings *settings) {
    optimizer_settings usual = {0};
    error err;
    CHECK(options_parse((const option_group[]){{optimizer_options, &usual}, {0}}, 0, NULL, NULL, NULL, &err));
    return settings->kind == OPTIMIZER_SGD &&
           (settings->epsilon != usual.epsilon || settings->betas.items[0] != usual.betas.items[0] ||
            settings->betas.items[1] != usual.betas.items[1]);
}

const char *optimizer_state_slot_name(const optimizer_settings *settings, state_slot which) {
    if (which == SLOT_OUTER_MOMENTUM)
        return settings->outer_momentum != 0 ? "outer_momentum" : NULL;
    if (settings->kind == OPTIMIZER_ADAMW)
        return which == SLOT_FIRST_MOMENT ? "exp_avg" : which == SLOT_SECOND_MOMENT ? "exp_avg_sq" : NULL;
    return which == SLOT_FIRST_MOMENT && settings->momentum != 0 ? "momentum_buffer" : NULL;
}

void optimizer_allocate(const optimizer_settings *settings, parameter_store *store) {
    for (state_slot which = 0; which < SLOT_COUNT; which++)
        if (optimizer_state_slot_name(settings, which))
            parameters_allocate(store, which, NULL);
}

static void update_flat_buffer(const optimizer_settings *settings, const flat_buffer *b, const optimizer_step *step) {
    device *on = b->group->owner_device;
    float *own_gradient = b->state_slots[SLOT_GRADIENT];
    const update_operands operands = {
        .count = b->held.count,
        .weights = b->state_slots[SLOT_WEIGHTS],
        .gradient = step->gradient ? step->gradient + b->flat_offset : own_gradient,
        .gradient_scale = (float)step->gradient_scale,
        .cleared = own_gradient,
        .narrowed = b->rounded,
    };
    double decay = b->of_matrices ? settings->weight_decay : 0, beta1 = settings->betas.items[0],
           beta2 = settings->betas.items[1];
    if (step->is_outer)
        LAUNCH(on, sgd, operands, b->state_slots[SLOT_OUTER_MOMENTUM], (float)settings->outer_lr, 0,
               (float)settings->outer_momentum, true);
    else if (settings->kind == OPTIMIZER_SGD)
        LAUNCH(on, sgd, operands, settings->momentum != 0 ? b->state_slots[SLOT_FIRST_MOMENT] : NULL, (float)step->lr,
               (float)decay, (float)settings->momentum, settings->nesterov);
    else
        LAUNCH(on, adamw, operands, b->state_slots[SLOT_FIRST_MOMENT], b->state_slots[SLOT_SECOND_MOMENT],
               .decay_factor = (float)(1 - step->lr * decay), .beta1 = (float)beta1, .rest1 = (float)(1 - beta1),
               .beta2 = (float)beta2, .rest2 = (float)(1 - beta2),
               .step_size = (float)(step->lr / (1 - pow(beta1, (double)step->number))),
               .root_scale = (float)(1 / sqrt(1 - pow(beta2, (double)step->number))),
               .epsilon = (float)settings->epsilon);
}

void optimizer_update(const optimizer_settings *settings, const parameter_store *store, parameter_group *group,
                      const optimizer_step *step) {
    if (group->frozen)
        return;
    EACH_FLAT_BUFFER (each, group)
        update_flat_buffer(settings, each, step);
    if (group->count && (group->sharded || group->offload)) /* the kernel has cleared only the state slot */
        device_zero(store->device, group->flat_buffers[0].gradient, group->count * (int64_t)sizeof(float));
}
