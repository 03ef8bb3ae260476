/* Which modules an adapter_config.json selects, by PEFT's rules. */
#pragma once

#include "base/json.h"

/* Refuses a module whose matrices PEFT would leave unread, and names the key that leaves it out. With `any_case`, a
 * listed target matches in either case. */
bool adapter_check_target(const json_t *config, const char *module, bool any_case, error *err);
