/* Comparing the memory plan with what the machine has, or with `device_memory`. */
#pragma once

#include "plan.h"
#include "stages/trainer/startup/placement.h"

/* How many tokens, or images of the usual size, a forward pass should take. The rows in `inputs` are ignored.
 *
 * On a CPU that has the room, the answer depends on the model alone. Otherwise it is the most that fit; the open
 * savings count only once a pass would get too short to be fast. It is at most `earlier`, unless that is 0, so that a
 * resumed run chooses the same size. */
int64_t fit_pass_tokens(plan_inputs inputs, const placement *where, int64_t earlier);
/* Whether a pass of that size fits the device as `inputs` are, with no further saving. */
bool fit_pass_is_possible(plan_inputs inputs, const placement *where, int64_t size);

/* Whether to keep the results of norms and gates for backward. Recomputing them gives the same bits in a third less
 * memory, for about 1% of a CPU's step and an estimated 2 to 3% of a GPU's. So only a GPU that has the room keeps them.
 * All other functions here plan without. */
bool fit_keeps_results(plan_inputs inputs, const placement *where);

/* Takes the cheapest open savings that fit the device and, on a CPU, the machine. If none do, it takes them all and
 * returns false. With `ranks`, all of this host's trainers must call it, and they come to the same plan. */
bool fit_savings(plan_inputs *inputs, const placement *where, layout *ranks);
/* The same question, of inputs as they are. */
bool fit_as_is(const plan_inputs *inputs, const placement *where, layout *ranks);

/* What must be in the host's memory at once, for all the run's processes there, without a snapshot. `through_host`
 * says that the averager sums the gradients in host memory. */
int64_t fit_host_bytes(const plan_inputs *inputs, const memory_plan *plan, bool through_host);
/* What counts against the device's memory. */
int64_t fit_device_bytes(const memory_plan *plan, const placement *where);
/* How much of the device's memory this trainer may use; INT64_MAX if nothing bounds it. */
int64_t fit_device_room(const placement *where);

/* The errors have the bytes needed and free, and the options that would make it fit. */
bool fit_check_device(const plan_inputs *inputs, const placement *where, error *err);
bool fit_check_host(const plan_inputs *inputs, const placement *where, bool through_host, error *err);
