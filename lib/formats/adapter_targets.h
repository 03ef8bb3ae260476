/* Which modules an adapter_config.json selects, by PEFT's rules. */
#pragma once

#include "base/json.h"

/* By `target_modules` alone, and by `target_parameters`. */
bool adapter_selects_module(const json_t *config, const char *module);
bool adapter_selects_parameter(const json_t *config, const char *parameter);
/* What rank_pattern or alpha_pattern, as `key` says, has for a module or a parameter. Without an entry, or without a
 * `config`, these return NULL and `fallback`. */
const json_t *adapter_pattern_entry(const json_t *config, const char *key, const char *name);
double adapter_pattern_value(const json_t *config, const char *key, const char *name, double fallback);

/* Refuses a module whose matrices PEFT would leave unread, and names the key that leaves it out. With `any_case`, a
 * listed target matches in either case. */
bool adapter_check_target(const json_t *config, const char *module, bool any_case, error *err);
