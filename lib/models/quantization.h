/* Which of a frozen base's matrices are quantised, and how they are kept.
 *
 * `quantize = nf4` takes what bitsandbytes takes: every linear layer but the head, and no embedding. It also takes the
 * experts, each by itself. Where the files are quantised already, they decide tensor by tensor. */
#pragma once

#include "models/model.h"

typedef enum { QUANTIZE_AUTO, QUANTIZE_NONE, QUANTIZE_NF4 } quantize_choice;

/* For an option's `choices`, in the enum's order. */
#define QUANTIZE_CHOICES "auto|none|nf4"

/* Refuses a quantization_config whose tensors we cannot read, and takes the key out, since no export is quantised.
 * Returns whether it is bitsandbytes'. */
bool quantization_read_config(config_reader *reader, json_t *json);

/* Sets `quantized` on the views that have such values. It changes no shape and no type. */
void quantization_mark(model *self, const frozen_home *frozen);
/* Before parameters_place: marks the views, turns their matrices to [outputs, inputs], and picks their types. */
void quantization_apply(model *self, const frozen_home *frozen);
