/* The parts of a base that train beside an adapter: whole modules, as peft's `modules_to_save`, and single tokens'
 * rows, as its `trainable_token_indices`. */
#pragma once

#include "models/model.h"

/* Refuses a name in the adapter's list that is no module of the model, or that peft would not take. */
bool trained_check_modules(const model *of, const adapter_settings *adapter, error *err);
/* Whether the list makes a tensor of the base train. A classifier's head trains anyway, and does not count. */
bool trained_reach_view(const model *of, const adapter_settings *adapter, const tensor_view *view);
/* Whether a module of the layers trains. */
bool trained_reach_layers(const model *of, const adapter_settings *adapter);
/* Adds the adapter's modules to `list`, which is `modules_to_save`, unless it has them. */
void trained_list_for_peft(const model *of, const adapter_settings *adapter, json_t *list);

/* For adapter_apply, once all is frozen and before any block has its adapter's group. */
void trained_apply(model *self);
/* The group of what trains in a block, which is made at the first call. */
parameter_group *trained_group(model *self, size_t block_index);
/* A view that the base's files do not have. */
tensor_view *trained_add_view(model *self, parameter *owner, int64_t rows, view_init init, const char *name);
