/* Which modules an adapter_config.json selects, by PEFT's rules. */
#pragma once

#include "base/json.h"

/* By `target_modules` alone, and by `target_parameters`. */
bool adapter_selects_module(const json_t *config, const char *module);
bool adapter_selects_parameter(const json_t *config, const char *parameter);

/* `patterns` is NULL, or an object that may have a rank_pattern and an alpha_pattern. Each maps regular expressions for
 * the ends of names to numbers, and its first match counts. */
bool adapter_check_patterns(const json_t *patterns, error *err);
bool adapter_pattern_names(const char *pattern, const char *name);
/* What the pattern `key` gives a module or a parameter. */
double adapter_pattern_value(const json_t *patterns, const char *key, const char *name, double fallback);

/* Refuses a module whose matrices PEFT would leave unread, and names the key that leaves it out. With `any_case`, a
 * listed target matches in either case. */
bool adapter_check_target(const json_t *config, const char *module, bool any_case, error *err);
