#include "nn/optim/schedule.h"

#include <math.h>

#define AT(field) OPTION_AT(schedule_settings, field)
const option schedule_options[] = {
    {"lr", AT(lr), .training_only = true, .peers_agree = true,
     .help = "The peak learning rate. Unset, it follows the kind of tuning, the model's width and the run's length."},
    {"schedule", AT(kind), .fallback = "cosine", .choices = "constant|linear|cosine|wsd", .training_only = true,
     .peers_agree = true,
     .help = "How the rate falls after the warm-up; wsd holds it, then falls linearly over the last fifth."},
    {"warmup", AT(warmup), .training_only = true, .peers_agree = true,
     .help = "The rate rises linearly for this long; a percentage of the run is rounded up to whole steps. Unset, it "
             "is 10% up to 100 steps and at least 2%, or 0 for a constant schedule."},
    {"decay_steps", AT(decay_steps), .fallback = "last", .min = 1, .word = "last", .training_only = true,
     .peers_agree = true, .help = "The step at which the rate reaches its floor."},
    {"min_lr_ratio", AT(min_ratio), .fallback = "0.1", .max = 1, .training_only = true, .peers_agree = true,
     .help = "The floor, as a share of the peak."},
    {0},
};

int64_t schedule_warmup_steps(const schedule_settings *settings, int64_t steps) {
    const step_amount warmup = settings->warmup;
    return (int64_t)(warmup.percent ? ceil(warmup.value * (double)steps / 100) : warmup.value);
}

static double remaining_share(int kind, double progress) {
    switch (kind) {
    case SCHEDULE_LINEAR:
        return 1 - progress;
    case SCHEDULE_COSINE:
        return (1 + cos(M_PI * progress)) / 2;
    case SCHEDULE_WSD:
        return fmin(1, 5 * (1 - progress));
    default:
        return 1;
    }
}

double schedule_rate(const schedule_settings *settings, int64_t step, int64_t steps) {
    double warmup = (double)schedule_warmup_steps(settings, steps);
    double now = (double)step, end = (double)(settings->decay_steps == OPTION_UNSET ? steps : settings->decay_steps);
    if (now <= warmup)
        return settings->lr * now / warmup;
    double progress = now >= end ? 1 : (now - warmup) / (end - warmup);
    return settings->lr * (settings->min_ratio + (1 - settings->min_ratio) * remaining_share(settings->kind, progress));
}
