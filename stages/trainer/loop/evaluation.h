/* Passes over held-out rows, which all replicas make together. In a run, a split is evaluated at most once at a step.
 */
#pragma once

#include "stages/trainer/trainer.h"

/* Both record the result, and do nothing without such rows. The first returns whether the loss is the best so far,
 * which that of weights not yet `trained` never is. It also records the answers to trainer.sample_prompts, with or
 * without rows. */
bool evaluation_validate(trainer *t, bool trained);
void evaluation_test(trainer *t);
/* The same for best/, if there is one. It replaces the weights, so it comes after the last save. */
bool evaluation_test_best(trainer *t, error *err);

/* All of `gradpipe eval`. */
bool evaluation_command(trainer *t, error *err);
