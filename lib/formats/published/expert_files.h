/* The ways in which files keep a layer's experts.
 *
 * Models and checkpoints have them as transformers 5 has them in memory: `experts.gate_up_proj` and
 * `experts.down_proj`, with a slab for each expert. Published files may have a tensor for each expert and projection
 * instead, or other names. A tensor store finds those under the names in memory too, and an export writes what the
 * family's published files have, which is what other programs expect. */
#pragma once

#include "base/file.h"
#include "base/json.h"

#define EXPERTS_GATE_UP "gate_up_proj"
#define EXPERTS_DOWN "down_proj"

/* The projections of an expert that is a module of its own. */
typedef struct {
    const char *gate, *up, *down;
} expert_projections;

/* Those of Qwen and those of Mixtral, and then a zeroed one. */
extern const expert_projections expert_spellings[];

/* Those of the family's published files; NULL if these have all experts in one tensor. */
const expert_projections *expert_projections_of(const char *model_type);

/* The name in memory of a tensor or a module that files call `name`. Most stay as they are. */
file_path expert_name_in_memory(const char *name);

/* Turns a list for safetensors_create into that of the family's published files. The data come in the same order. */
void expert_list_as_published(const char *model_type, json_t *tensors);
