/* Adapters, applied to a model from outside: its own weights are frozen, and a few new ones train. A classification
 * head trains too. The new tensors have the names that PEFT saves them under. */
#pragma once

#include "models/model.h"

/* Whether config->adapter suits the model: each LoRA target names a linear layer, and a prompt leaves room. */
bool tuning_check(const model_config *config, error *err);
/* Whether these targets name the same layers as those of config->adapter. */
bool tuning_targets_agree(const model_config *config, const text_list *targets);
/* For model_new, between declaring and allocating. */
void tuning_apply(model *self);

/* The adapter_config.json of what a model with this config trains. */
json_t *tuning_peft_config(const model_config *config, const char *base_name);
