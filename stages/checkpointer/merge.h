/* Folding a LoRA adapter into its base, which gives a plain model. */
#pragma once

#include "models/load.h"

/* Writes the new folder `out`, which appears whole or not at all: each weight of the base, plus scale * B A where the
 * adapter has those, summed in fp32 and rounded once to `type`. It streams, so the model need not fit in memory.
 * `folder` is an adapter's, or a checkpoint of one. Its head, labels, tokenizer and generation settings are carried. */
bool merge_write(const char *folder, const char *out, dtype type, error *err);
