/* What would make a run fit its memory. */
#pragma once

#include "fit.h"

/* Ends the refusal that `err` begins with the settings that a plan finds to be enough, and returns false. */
bool advice_add(plan_inputs inputs, const placement *where, bool through_host, error *err);
