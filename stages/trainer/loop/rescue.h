/* Saving without a vote, when the next one may never come. The state changes only after a verdict, so in any wait
 * before that it is the state of the last finished step. */
#pragma once

#include "stages/trainer/trainer.h"

/* From now on, a wait for another process heeds the supervisor's `rescue`, and a long wait for a batch its `save`. */
void rescue_prepare(trainer *t);
/* For a place that may not lead to a wait. Does not return if the supervisor has said `rescue`. */
void rescue_if_asked(trainer *t);
