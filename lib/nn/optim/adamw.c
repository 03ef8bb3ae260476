/* AdamW, with PyTorch's formulas and its names for the state; and the same with 8-bit moments, as in bitsandbytes. */
#include <math.h>

#include "nn/optim/rule.h"

typedef struct {
    number_list betas;
    double epsilon;
} adamw_settings;

#define AT(field) OPTION_AT(adamw_settings, field)
static const option options[] = {
    {"betas", AT(betas), .fallback = "0.9,0.95", .max = 1, .form = "B1,B2", .training_only = true, .peers_agree = true,
     .help = "AdamW's decay rates for the mean and the variance."},
    {"eps", AT(epsilon), .fallback = "1e-8", .min = 1e-30, .training_only = true, .peers_agree = true,
     .help = "Added to AdamW's denominator."},
    {0},
};

static bool check(const void *settings, error *err) {
    const double *betas = ((const adamw_settings *)settings)->betas.items;
    return (betas[0] < 1 && betas[1] < 1) || fail_key(err, "betas", "each must be below 1");
}

enum { MEAN, VARIANCE };

static void declare_state(const void *settings, parameter_role role, slot_format state[RULE_SLOTS]) {
    (void)settings, (void)role;
    state[MEAN] = (slot_format){"exp_avg", DTYPE_F32};
    state[VARIANCE] = (slot_format){"exp_avg_sq", DTYPE_F32};
}

/* An embedding keeps floats, as under transformers' Trainer. A row's gradient is mostly zero, so a variance that was
 * rounded to zero would stay so, and the mean would be divided by eps alone. Vectors are too small to matter. */
static void declare_8bit_state(const void *settings, parameter_role role, slot_format state[RULE_SLOTS]) {
    declare_state(settings, role, state);
    if (role == ROLE_MATRIX || role == ROLE_HEAD)
        state[MEAN].type = DTYPE_DYNAMIC8, state[VARIANCE].type = DTYPE_UDYNAMIC8;
}

static void update(const void *settings, const update_range *range) {
    const adamw_settings *own = settings;
    const double beta1 = own->betas.items[0], beta2 = own->betas.items[1], number = (double)range->number;
    const adamw_factors by = {
        .decay_factor = (float)(1 - range->lr * range->weight_decay),
        .beta1 = (float)beta1,
        .rest1 = (float)(1 - beta1),
        .beta2 = (float)beta2,
        .rest2 = (float)(1 - beta2),
        .step_size = (float)(range->lr / (1 - pow(beta1, number))),
        .root_scale = (float)(1 / sqrt(1 - pow(beta2, number))),
        .epsilon = (float)own->epsilon,
    };
    void *mean = range->state[MEAN], *variance = range->state[VARIANCE];
    if (range->state_types[MEAN] == DTYPE_F32)
        LAUNCH(range->on, adamw, .on = range->operands, .mean = mean, .variance = variance, .by = by);
    else
        LAUNCH(range->on, adamw8bit, .on = range->operands, .mean = mean, .variance = variance, .by = by);
}

/* Betas are typed in decimals, so one that lands on the limit may miss it in its last bits. */
static const double LEAST_BETA = 0.05, SLACK = 1e-9;

/* With k = batch / base_batch, eps becomes eps / sqrt(k), and each beta becomes 1 - k (1 - beta). */
static bool scale_to_batch(void *settings, int64_t batch, int64_t base_batch, error *err) {
    adamw_settings *own = settings;
    double *betas = own->betas.items;
    const double k = (double)batch / (double)base_batch;
    const double lowest = fmin(betas[0], betas[1]), most_k = fmax(1, (1 - LEAST_BETA + SLACK) / (1 - lowest));
    if (k > most_k)
        return fail_key(
            err, "base_batch",
            "a batch of %" PRId64 " is %g times %" PRId64 ", so the square-root rule would take the beta %g to %g, "
            "and below %g AdamW keeps next to no average; use a batch of at most %.0f, or tune for a larger base_batch",
            batch, k, base_batch, lowest, round((1 - k * (1 - lowest)) * 1e6) / 1e6 + 0.0, LEAST_BETA,
            floor(most_k * (double)base_batch));
    own->epsilon /= sqrt(k);
    for (int i = 0; i < 2; i++)
        betas[i] = 1 - k * (1 - betas[i]);
    return true;
}

const optimizer_rule adamw_rule = {
    .name = "adamw",
    .options = options,
    .settings_bytes = sizeof(adamw_settings),
    .options_may_idle = true, /* so that a manifest which sets betas can be tried with another optimizer */
    .declare_state = declare_state,
    .update = update,
    .check = check,
    .scale_to_batch = scale_to_batch,
};

const optimizer_rule adamw8bit_rule = {
    .name = "adamw8bit",
    .options = options,
    .settings_bytes = sizeof(adamw_settings),
    .options_may_idle = true,
    .least_quantized_elements = 4096,
    .declare_state = declare_8bit_state,
    .update = update,
    .check = check,
    .scale_to_batch = scale_to_batch,
};
