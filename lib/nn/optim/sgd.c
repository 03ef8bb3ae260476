/* SGD, with PyTorch's formulas and its name for the state. */
#include <math.h>

#include "nn/optim/rule.h"

typedef struct {
    double momentum;
    bool nesterov;
} sgd_settings;

#define AT(field) OPTION_AT(sgd_settings, field)
static const option options[] = {
    {"momentum", AT(momentum), .fallback = "0", .max = 1, .training_only = true, .peers_agree = true,
     .help = "SGD's momentum."},
    {"nesterov", AT(nesterov), .fallback = "false", .training_only = true, .peers_agree = true,
     .help = "Use Nesterov's form of SGD's momentum."},
    {0},
};

static bool check(const void *settings, error *err) {
    const sgd_settings *own = settings;
    return !own->nesterov || own->momentum > 0 || fail_key(err, "nesterov", "needs a momentum above 0");
}

static void declare_state(const void *settings, parameter_role role, slot_format state[RULE_SLOTS]) {
    (void)role;
    if (((const sgd_settings *)settings)->momentum > 0)
        state[0] = (slot_format){"momentum_buffer", DTYPE_F32};
}

static void update(const void *settings, const update_range *range) {
    const sgd_settings *own = settings;
    LAUNCH(range->on, sgd, .on = range->operands, .velocity = range->state[0], .lr = (float)range->lr,
           .weight_decay = (float)range->weight_decay, .momentum = (float)own->momentum, .nesterov = own->nesterov);
}

static double usual_rate(double adamw_rate) {
    return fmin(100 * adamw_rate, 0.3);
}

const optimizer_rule sgd_rule = {
    .name = "sgd",
    .options = options,
    .settings_bytes = sizeof(sgd_settings),
    .declare_state = declare_state,
    .update = update,
    .check = check,
    .usual_rate = usual_rate,
};
