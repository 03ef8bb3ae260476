#include "nn/optim/loss_scale.h"

#include <math.h>

#define AT(field) OPTION_AT(loss_scale_settings, field)
const option loss_scale_options[] = {
    {"loss_scale", AT(first), .fallback = "1024", .min = 1e-9, .max = 1e30, .training_only = true,
     .help = "fp16 only: what the mean loss is first multiplied by. An overflow skips the update and halves it."},
    {"loss_scale_steps", AT(steps), .fallback = "1024", .min = 1, .training_only = true,
     .help = "fp16 only: how many clean steps in a row double the loss scale."},
    {"min_loss_scale", AT(least), .min = 1e-9, .max = 1e30, .training_only = true,
     .help = "fp16 only: the least loss scale; unless set, 1 or the first if that is less. Overflows at this scale "
             "count as divergence."},
    {"max_loss_scale", AT(most), .min = 1e-9, .max = 1e30, .training_only = true,
     .help = "fp16 only: the greatest loss scale; unless set, 2^32 or the first if that is more."},
    {0},
};

static double least(const loss_scale_settings *settings) {
    return settings->least > 0 ? settings->least : fmin(1, settings->first);
}

static double most(const loss_scale_settings *settings) {
    return settings->most > 0 ? settings->most : fmax(0x1p32, settings->first);
}

bool loss_scale_check(const loss_scale_settings *settings, error *err) {
    if (settings->first < least(settings))
        return fail_key(err, "min_loss_scale", "is above loss_scale, which is %g", settings->first);
    return settings->first <= most(settings) ||
           fail_key(err, "max_loss_scale", "is below loss_scale, which is %g", settings->first);
}

bool loss_scale_is_changed(const loss_scale_settings *settings) {
    for (const option *row = loss_scale_options; row->name; row++)
        if (option_is_changed(row, settings))
            return true;
    return false;
}

void loss_scale_settle(const loss_scale_settings *settings, loss_scale *state) {
    state->scale = fmin(fmax(state->scale > 0 ? state->scale : settings->first, least(settings)), most(settings));
}

bool loss_scale_advance(const loss_scale_settings *settings, loss_scale *state, bool overflowed) {
    const double before = state->scale;
    state->clean_steps = overflowed ? 0 : (state->clean_steps + 1) % settings->steps;
    if (state->clean_steps == 0)
        state->scale *= overflowed ? 0.5 : 2;
    loss_scale_settle(settings, state);
    return !overflowed || state->scale < before;
}

float loss_scale_factor(double scale, int64_t targets) {
    for (int64_t covered = 1; covered < targets; covered *= 2)
        scale /= 2;
    return (float)scale;
}
