/* Holding the memory plan against what the machine has, or against `device_memory`. */
#pragma once

#include "plan.h"
#include "stages/trainer/startup/placement.h"

/* How many tokens, or images of the usual size, a forward pass should take; the inputs's own rows are not read. On a
 * CPU with no limit it depends on the model alone. Else it is the most that fit, up to `earlier` unless that is 0, so
 * that a resumed run chooses the same. `may_offload` gives up some state on the device before a pass gets too short to
 * be fast. */
int64_t fit_pass_tokens(plan_inputs inputs, const placement *where, int64_t earlier, bool may_offload);

/* Whether to keep the results of norms and gates for backward. Making them again gives the same bits in a third less
 * memory, for about 1% of a CPU's step and an estimated 2 to 3% of a GPU's. So only a GPU that has the room keeps them.
 * All other functions here plan without. */
bool fit_keeps_results(plan_inputs inputs, const placement *where);

/* offload = auto climbs a ladder from rung 0, none: the optimizer's state leaves block by block, and then the rest.
 * The first gives the lowest rung from `least` on at which the inputs fits, or else the top one. */
int64_t fit_offload_rung(plan_inputs inputs, const placement *where, int64_t least);
sharding fit_offload_at(const plan_inputs *inputs, int64_t rung);

/* What must be in the host's memory at once, for all its trainers. `through_host`: an averager that sums would do so
 * there. */
int64_t fit_host_bytes(const plan_inputs *inputs, const memory_plan *plan, bool through_host);
/* What counts against the device's memory. */
int64_t fit_device_bytes(const memory_plan *plan, const placement *where);
/* What there is of it; INT64_MAX if nothing bounds it. */
int64_t fit_device_room(const placement *where);

/* The errors have the bytes needed and free, and the options that would make it fit. */
bool fit_check_device(const plan_inputs *inputs, const placement *where, error *err);
bool fit_check_host(const plan_inputs *inputs, const placement *where, bool through_host, error *err);
