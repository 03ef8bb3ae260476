/* Folding a LoRA adapter into its base, which gives a plain model. */
#pragma once

#include "models/load.h"

/* Writes the new folder `out`, which appears whole or not at all: each weight of the base, plus scale * B A where the
 * adapter has those, summed in fp32 and rounded once to `type`. It streams, so the model need not fit in memory.
 * `folder` is an adapter's, or a checkpoint of one. Its head, labels, tokenizer and generation settings are carried. */
bool merge_write(const char *folder, const char *out, dtype type, error *err);

typedef struct {
    int64_t needed_bytes, available_bytes;
    bool ran;                             /* false if the memory does not suffice */
    double largest_change, largest_logit; /* in magnitude; NaN if a logit is */
} merge_probe;

/* Compares the logits of `merged` with those of the adapter on its base, in fp32 on the CPU, after each of a few fixed
 * ids. One model is in memory at a time. */
bool merge_compare(const char *folder, const char *merged, merge_probe *out, error *err);
