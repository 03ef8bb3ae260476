/* A run's settings once the stages have resolved them: as run.pipe, and as the run's identity, which is the part that a
 * resume must repeat. Each option's own declaration says which part it belongs to. */
#pragma once

#include "pipeline.h"

/* From full key to value, or to fingerprint. */
json_t *identity_of(const pipeline *line);
/* The keys that give the run's length, with their values. */
json_t *identity_length(const pipeline *line);

/* Names the first key that differs from `saved`. Unless `complete`, keys that a stage may still resolve are left out.
 */
bool identity_check(const pipeline *line, const json_t *saved, bool complete, error *err);
/* Appends how to start afresh, and how to branch if that can be done, to the message of a refused resume. */
void identity_advise_other_runs(const pipeline *line, const json_t *saved, bool complete, buffer *advice);

/* For `eval` of a run on its own validation split: refuses data other than that which the run split. */
bool identity_check_split(const pipeline *line, error *err);

bool identity_write_manifest(const pipeline *line, error *err);
