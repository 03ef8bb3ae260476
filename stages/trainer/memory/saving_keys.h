/* From the keys that save memory to a plan's inputs, and back to run.pipe. docs/memory.md has the rules. */
#pragma once

#include "plan.h"

/* Sets the savings that the keys give, and opens those among `possible` that are left to the plan. After a restart
 * none is open: they are what the run went with. */
bool saving_keys_read(stage *owner, saving_set possible, plan_inputs *inputs, error *err);
/* Sets the open savings as the last start of a resumed run had them. False if the user asks for a fresh plan. */
bool saving_keys_recall(stage *owner, plan_inputs *inputs);
/* Whether the user set it, now or at an earlier start. */
bool saving_key_is_given(const stage *owner, const char *key);
void saving_keys_resolve(stage *owner, const plan_inputs *inputs);
