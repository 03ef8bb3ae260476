/* A key that a resume leaves unset keeps the run's value, whatever its default has become since.
 *
 * The value is the one in run.pipe. An option that is declared `local` concerns this machine, or names a program, a
 * folder or an address. What a stage chose for it is chosen again at each start. What the user gave it is kept in
 * local.json, and counts only in the folder where it was given, since a copy may be somebody else's. */
#pragma once

#include "pipeline.h"

/* A stage's `command` is kept as a local key is. Call this before the stages describe themselves. */
void inheritance_apply_commands(pipeline *line);
/* Adds the run's values to the manifest, if it has begun to train; until it has saved, only those that were given.
 * The stages must have described themselves. */
bool inheritance_apply(pipeline *line, error *err);

/* The names of the stage's options whose values were only kept from the run. With `only_derived`, those of them that
 * a stage had chosen, and no user. */
json_t *inheritance_list(const pipeline *line, const pipeline_stage *owner, bool only_derived);

/* Writes local.json. */
bool inheritance_save(const pipeline *line, error *err);
