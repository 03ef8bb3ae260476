/* Choosing the cheapest savings that fit. Only those that the plan's inputs leave `open` are changed. */
#pragma once

#include "plan.h"

/* The same with each open saving among `which` at its most. */
plan_inputs savings_at_most(plan_inputs inputs, saving_set which);
/* The same with nothing of any open saving. */
plan_inputs savings_at_least(plan_inputs inputs);

typedef bool fit_test(const plan_inputs *inputs, const void *context);

/* Takes as little of the dearest saving as it can, then as little of the next, and so on. If nothing fits, it returns
 * false and leaves them all at their most. */
bool savings_choose(plan_inputs *inputs, fit_test *fits, const void *context);

/* For people, in one line; empty if nothing is saved. */
file_path savings_describe(const plan_inputs *inputs);
