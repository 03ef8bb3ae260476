/* Summaries, votes and verdicts as the port `gradients` carries them (docs/protocol.md). A summary is {"sums": {...},
 * "peaks": {...}}, and votes are among its sums. The readers take outside data: a figure that is missing counts as 0,
 * and a missing loss as NaN. */
#pragma once

#include "base/json.h"
#include "parallel/verdict.h"

json_t *summary_to_json(const step_summary *summary);
step_summary summary_from_json(const json_t *fields, size_t task_count);

/* These three are about the object `sums`. The last leaves out the protocol's own names, and those that do not fit. */
json_t *votes_to_json(step_votes votes);
step_votes votes_from_json(const json_t *sums);
void named_sums_add_json(named_sums *total, const json_t *sums);

/* The averager has the last word on saving, evaluating and stopping, so those votes are read from its flags. */
step_verdict verdict_from_json(const json_t *fields, size_t task_count);

/* ---- For an averager, which must pass on figures whose names it does not know ---- */

/* Folds one replica's summary into `total`, an object that starts empty. Call it in rank order. */
void summary_merge_json(json_t *total, const json_t *summary);
/* The fields of the message `verdict`. */
json_t *verdict_decide_json(const json_t *total, double square_sum, double clip);
