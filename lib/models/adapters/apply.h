/* Adapters, applied to a model from outside: its own weights are frozen, and a few new ones train. A classification
 * head trains too, and so do the modules and the tokens' rows that the adapter names (trained.h). The new tensors have
 * the names that PEFT saves them under. */
#pragma once

#include "models/model.h"

/* Whether the architecture has what this kind of adapter attaches to. */
bool adapter_kind_suits(adapter_kind kind, const model_architecture *architecture);
/* That, and whether each LoRA target names something (targets.h), or a prompt leaves room for tokens. */
bool adapter_check(const adapter_settings *adapter, const model_architecture *architecture, error *err);
/* Whether `targets` name the same layers as the adapter's. */
bool adapter_targets_agree(const adapter_settings *adapter, const model_architecture *architecture,
                           const text_list *targets);
/* The same for the modules that train whole. */
bool adapter_modules_agree(const adapter_settings *adapter, const model_architecture *architecture,
                           const text_list *modules);
/* LoRA's targets if none are given. The list is the caller's. */
text_list adapter_default_targets(const model_architecture *architecture);
/* peft has no dropout for LoRA on a mixture's experts or router, and would not load such an adapter. */
bool adapter_takes_dropout(const adapter_settings *adapter, const model_architecture *architecture);
/* Whether a module of the layers trains whole. */
bool adapter_trains_layers(const adapter_settings *adapter, const model_architecture *architecture);
/* For model_new, between declaring and allocating: freezes what the tuning does not train, and adds its adapter. */
void adapter_apply(model *self);

/* The adapter_config.json of the tuning's adapter. */
json_t *adapter_peft_config(const model_architecture *architecture, const model_tuning *tuning, const char *base_name);
