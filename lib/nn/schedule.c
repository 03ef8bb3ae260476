#include "nn/schedule.h"

#include <math.h>

#define AT(field) OPTION_AT(schedule_settings, field)
const option schedule_options[] = {
    {"lr", AT(lr), .fallback = "3e-4", .training_only = true, .help = "The peak learning rate."},
    {"schedule", AT(kind), .fallback = "cosine", .choices = "constant|linear|cosine|wsd", .training_only = true,
     .help = "How the rate falls after the warm-up; wsd holds it, then falls linearly over the last fifth."},
    {"warmup", AT(warmup), .training_only = true,
     .help = "The rate rises linearly for this long; a percentage of the run is rounded up to whole steps. Unset, it "
             "is 2%, or 0 for a constant schedule."},
    {"decay_steps", AT(decay_steps), .fallback = "last", .min = 1, .word = "last", .training_only = true,
     .help = "The step at which the rate reaches its floor."},
    {"min_lr_ratio", AT(min_ratio), .fallback = "0.1", .max = 1, .training_only = true,
     .help = "The floor, as a share of the peak."},
    {0},
};

step_amount schedule_usual_warmup(const schedule_settings *settings) {
    return settings->kind == SCHEDULE_CONSTANT ? (step_amount){0, false} : (step_amount){2, true};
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
    double warmup =
        settings->warmup.percent ? ceil(settings->warmup.value * (double)steps / 100) : settings->warmup.value;
    double now = (double)step, end = (double)(settings->decay_steps == OPTION_UNSET ? steps : settings->decay_steps);
    if (now <= warmup)
        return settings->lr * now / warmup;
    double progress = now >= end ? 1 : (now - warmup) / (end - warmup);
    return settings->lr * (settings->min_ratio + (1 - settings->min_ratio) * remaining_share(settings->kind, progress));
}
