/* Where a run starts: at its newest checkpoint that verifies, else at the one that it branches from, else at step 0.
 * Nothing in the run folder changes before go, so a refused resume harms nothing. */
#pragma once

#include "formats/run/run_folder.h"
#include "wire/stage.h"

/* Tells the supervisor what a resume must repeat, and publishes the fact `start`. `from` may be NULL. The `step`
 * and `cause` of each checkpoint that it passes over go to the array `damaged`. */
bool start_find(stage *self, const char *from, json_t *damaged, error *err);

/* After go: moves damaged checkpoints aside, with a warning, and sweeps what an interrupted save left. */
bool start_tidy(stage *self, const json_t *damaged, error *err);
