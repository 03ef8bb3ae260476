/* Holding the memory plan against what the machine has. */
#pragma once

#include "placement.h"
#include "plan.h"

/* How many tokens a forward pass should take; the subject's own rows are not read. On a CPU it depends on the model
 * alone. On a GPU it is the most that fit, up to `earlier` unless that is 0, so that a resumed run chooses the same. */
int64_t fit_pass_tokens(plan_subject subject, const placement *where, int64_t earlier);

/* What must be in the host's memory at once: CPU trainers, and the gradients that go through the averager. */
int64_t fit_host_bytes(const memory_plan *plan, const placement *where, int replicas, bool through_host);

/* The error has the bytes needed and free, and the options that would make it fit. */
bool fit_check(const plan_subject *subject, const placement *where, int replicas, bool through_host, error *err);
