/* How evenly a mixture's tokens spread over its experts, from the counts in a step's summary. docs/formats.md lists the
 * fields. */
#pragma once

#include "models/model.h"
#include "parallel/summary.h"

/* Whether the summary has any choice of this model's experts. */
bool expert_load_is_known(const model *of, const step_summary *total);
/* The two figures of each `step` record. */
json_t *expert_load_figures(const model *of, const step_summary *total);

/* Whether a run of `steps` has an `experts` record at this step, and that record's fields. */
bool expert_load_is_due(int64_t step, int64_t steps);
json_t *expert_load_record(const model *of, const step_summary *total, int64_t step);
