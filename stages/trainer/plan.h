/* The memory plan: the real step, run on a device that only counts. */
#pragma once

#include "engine.h"

typedef struct {
    int64_t parameters;
    int64_t gradient_bytes;
    int64_t state_bytes;      /* weights and optimizer state, as a checkpoint holds them */
    int64_t activation_bytes; /* what a pass adds at its peak */
    int64_t device_bytes;
} memory_plan;

/* `optimizer` is NULL for evaluation alone. */
memory_plan plan_memory(const model_config *config, const device *real, engine_capacity capacity,
                        const optimizer_settings *optimizer);

/* How many tokens a forward pass should take. It depends on the model alone, so a resumed run chooses the same. */
int64_t plan_pass_tokens(const model_config *config);
