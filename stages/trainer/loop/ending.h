/* How a run ends. Each of these is called by all trainers alike, and returns what the stage's `run` should. */
#pragma once

#include "stages/trainer/trainer.h"

/* For rescue.h: saves the last finished step, unless it is saved already. Of the other stages it needs only the
 * checkpointer. */
void ending_rescue(trainer *t);

/* After the last step, or when it finishes early or `stops`: the last evaluations, the last save and the last record.
 */
bool ending_conclude(trainer *t, bool stops, error *err);
/* After MOST_FAILED_IN_A_ROW steps that were not finite. */
bool ending_diverge(trainer *t, error *err);
