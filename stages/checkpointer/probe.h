/* How far two models' logits differ after each of a few fixed ids, or on an image of noise: what merging an adapter has
 * changed. It runs in fp32 on the CPU, with one block's weights in memory at a time. */
#pragma once

#include "base/error.h"

typedef struct {
    int64_t needed_bytes, available_bytes;
    bool ran;                             /* false if the memory does not suffice */
    double largest_change, largest_logit; /* in magnitude; NaN if a logit is */
} probe_result;

/* Each folder is a whole model's or a LoRA adapter's, with weights. */
bool probe_compare(const char *before, const char *after, probe_result *out, error *err);
