/* Folding a LoRA adapter into its base, which gives a plain model. */
#pragma once

#include "models/frozen_base.h"

/* Writes the new folder `out`, which appears whole or not at all: each weight of the base, plus scale * B A where the
 * adapter has those, summed in fp32 and rounded once to `type`. It streams, so the model need not fit in memory.
 * `folder` is an adapter's, or a checkpoint of one. Its head, labels, tokenizer and generation settings are carried.
 * It may also be a quantised model's, which becomes one of floats. `base` gets merged_describe_base's line. */
bool merge_write(const char *folder, const char *out, dtype type, quantize_choice quantize, file_path *base,
                 error *err);
