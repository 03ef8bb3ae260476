/* Short names for the files of trials alone. */
#pragma once

#include "compute/checks/trials.h"

#define pick trial_pick
#define input(t, count) trial_random(t, AS_ACTIVATION, count, 1)
#define output(t, count) trial_random(t, AS_ACTIVATION, count, NAN)
#define floats(t, count) trial_random(t, AS_FLOAT, count, 1)
#define scratch(t, count) trial_random(t, AS_SCRATCH, count, NAN)
