/* Where a run's weights came from, in a form that may be published: the base, the data's names and sizes, the settings
 * and the results. It has no secret, no command, and of any path only the end. docs/formats.md lists the fields. */
#pragma once

#include "base/json.h"

/* The member of a checkpoint's index, and of a stamp, that holds it. */
#define PROVENANCE_KEY "provenance"

/* All but the results, from the run's manifest and pins. `identity` says which keys shape the weights. `data` is the
 * loader's fact, or NULL. */
json_t *provenance_gather(const char *run_folder, const json_t *identity, const json_t *data);

/* Of a checkpoint, final/ or best/, with the `step` and its `results`. Any other model or adapter has at most a base.
 */
json_t *provenance_of(const char *folder);

/* Whether the text is OWNER/NAME in the hub's alphabet. */
bool provenance_is_hub_id(const char *text);
