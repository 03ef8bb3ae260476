/* What the trainers of a fixed group are told: pure functions of what they all asked.
 *
 * `of_hosts` has a list for each host, of its trainers' questions in rank order. Every host works out the same answer.
 */
#pragma once

#include "base/json.h"

/* All trainers' `sums` and `peaks`, merged. Ends the process unless every host has asked what `own` asks. */
json_t *answers_merge(const json_t *of_hosts, const json_t *own);

/* The fields of the answer to each type of question. `square_sum` is that of the gradient that the averagers summed. */
json_t *answers_verdict(const json_t *of_hosts, const json_t *total, double square_sum);
json_t *answers_total(const json_t *of_hosts, json_t *total);
json_t *answers_shared(const json_t *of_hosts);
