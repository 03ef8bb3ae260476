/* A step is a transaction, and its verdict is a pure function of what the replicas report.
 *
 * A summary is {"sums": {...}, "peaks": {...}}: named figures that add up, and named figures of which the greatest
 * counts. `targets` weighs the gradient; `save`, `evaluate` and `stop` are votes. */
#pragma once

#include "base/json.h"

/* Folds one replica's summary into `total`, an object that starts empty. Call it in rank order. */
void summary_merge(json_t *total, const json_t *summary);

/* `square_sum` is that of the summed gradient, before it is divided by the targets; a `clip` of 0 is none.
 * Returns the total with `apply`, `scale` (what the summed gradient is multiplied by), `grad_norm`, `square_sum` and
 * the three votes' results. */
json_t *verdict_decide(const json_t *total, double square_sum, double clip);
