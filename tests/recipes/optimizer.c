/* An optimizer: SGD with momentum on each matrix's gradient, scaled to a root mean square of 1. AdamW updates the other
 * tensors. Its line in OPTIMIZER_RULES is R(normalized_rule). */
#include <math.h>

#include "nn/optim/rule.h"

typedef struct {
    double momentum;
} normalized_settings;

#define AT(field) OPTION_AT(normalized_settings, field)
static const option options[] = {
    {"matrix_momentum", AT(momentum), .fallback = "0.9", .max = 1, .training_only = true, .peers_agree = true,
     .help = "The momentum of the matrices' normalized gradients."},
    {0},
};

static void declare_state(const void *settings, parameter_role role, slot_format state[RULE_SLOTS]) {
    (void)settings, (void)role;
    state[0] = (slot_format){"momentum_buffer", DTYPE_F32};
}

static double square_sum(device *on, const float *x, int64_t count) {
    double sum, *total = device_take(on, sizeof sum);
    device_zero(on, total, sizeof sum);
    LAUNCH(on, square_sum, .count = count, .x = x, .out = total);
    device_read(on, &sum, total, sizeof sum);
    device_release(on, total, sizeof sum);
    return sum;
}

static void update(const void *settings, const update_range *matrix) {
    const normalized_settings *own = settings;
    update_operands operands = matrix->operands;
    const double sum = square_sum(matrix->on, operands.gradient, operands.count);
    operands.gradient_scale = sum > 0 ? (float)sqrt((double)(matrix->rows * matrix->columns) / sum) : 0;
    LAUNCH(matrix->on, sgd, .on = operands, .velocity = matrix->state[0], .lr = (float)matrix->lr,
           .weight_decay = (float)matrix->weight_decay, .momentum = (float)own->momentum);
}

const optimizer_rule normalized_rule = {
    .name = "normalized",
    .options = options,
    .settings_bytes = sizeof(normalized_settings),
    .needs_whole_matrices = true,
    .for_other_roles = &adamw_rule,
    .declare_state = declare_state,
    .update = update,
};
