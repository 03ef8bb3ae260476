/* Keeps fp16's gradients within its range. The scale halves at each overflow, and doubles after a run of clean steps.
 * It applies between the loss and the parameters' gradients only, so nothing outside a trainer sees it. */
#pragma once

#include "base/options.h"

typedef struct {
    double first, least, most;
    int64_t steps;
} loss_scale_settings;

extern const option loss_scale_options[];
bool loss_scale_check(const loss_scale_settings *settings, error *err);

/* Whether any key has another value than its default. */
bool loss_scale_is_changed(const loss_scale_settings *settings);

typedef struct {
    double scale; /* 0 under a precision that does not scale the loss */
    int64_t clean_steps;
} loss_scale;

/* Starts a state that has no scale yet, and brings any other within the bounds. */
void loss_scale_settle(const loss_scale_settings *settings, loss_scale *state);
/* After a step. False if it overflowed and the scale could not fall any further. */
bool loss_scale_advance(const loss_scale_settings *settings, loss_scale *state, bool overflowed);

/* What a pass multiplies its summed loss by before anything is rounded to 16 bits: the scale divided by the number of
 * targets. That number is first rounded up to a power of two, so that undoing the division is exact. */
float loss_scale_factor(double scale, int64_t targets);
