/* What LoRA's targets reach in a model, by peft's rules.
 *
 * A target names a linear module by the end of its name. It names the experts of a mixture, or a router that is no
 * linear module to peft, as `target_parameters` does: `experts.gate_up_proj`, `experts.down_proj`, `gate.weight`.
 *
 * Where transformers 4 had a module for each expert (formats/published/expert_files.h), peft still takes the names of
 * those, and all-linear then reaches the experts and the router. The gate and up projections had a LoRA each, so if
 * they are named in that way, gate_up_proj gets twice the rank and twice the alpha. */
#pragma once

#include "models/model.h"

typedef enum { PROJECTION_GATE_UP, PROJECTION_DOWN, PROJECTIONS } expert_projection;

/* With a rank of 0 there is none. */
typedef struct {
    int64_t rank;
    double alpha;
} lora_size;

/* As in peft, they pass over what trains whole, and all-linear has neither the embedding nor the head. */
bool targets_reach_module(const model *of, const adapter_settings *adapter, const linear_module *module);
bool targets_reach_table(const model *of, const adapter_settings *adapter, token_table which);
/* The full names of all that they reach, as a pattern sees them. The list is the caller's. */
text_list targets_reached(const model *of, const adapter_settings *adapter);
lora_size targets_size_for_module(const adapter_settings *adapter, const linear_module *module);
lora_size targets_size_for_experts(const model *of, const adapter_settings *adapter, const experts_module *experts,
                                   expert_projection which);
/* Whether they reach anything that peft takes as a parameter. */
bool targets_reach_parameters(const model *of, const adapter_settings *adapter);

/* Refuses a target that reaches nothing, and what peft would not load. */
bool targets_check(const model *of, const adapter_settings *adapter, error *err);
/* Every linear module of a dense model. Of a mixture, also the experts, but no router. */
text_list targets_by_default(const model *of);
/* The keys of adapter_config.json that make peft choose the same, at the same ranks. */
json_t *targets_peft_config(const model *of, const adapter_settings *adapter);
