/* `gradpipe eval --score` and `--program`: answers the loader's prompts with the model and with its base, and scores
 * the answers. */
#pragma once

#include "stages/trainer/trainer.h"

/* Before the loader reads anything: refuses a model or a layout that cannot be scored. */
bool scoring_check(const trainer *t, error *err);
/* Once the fact `model` is published. It takes the place of the rest of start-up, and of the evaluation. */
bool scoring_command(trainer *t, error *err);
