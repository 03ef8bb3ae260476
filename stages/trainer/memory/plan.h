/* The memory plan: the real step, run on a device that only counts. */
#pragma once

#include "stages/trainer/loop/engine.h"
#include "stages/trainer/loop/samples.h"
#include "stages/trainer/startup/layout.h"

/* The ways to save a device's memory that a plan may choose, from the cheapest on. */
typedef enum {
    SAVING_EMBEDDING,
    SAVING_RECOMPUTE,
    SAVING_CHUNKS,
    SAVING_INPUTS,
    SAVING_OFFLOAD,
    SAVING_COUNT
} saving_kind;

typedef unsigned saving_set;
enum { ALL_SAVINGS = (1 << SAVING_COUNT) - 1 };

static inline saving_set saving_alone(saving_kind which) {
    return 1U << which;
}

static inline bool saving_is_in(saving_set set, saving_kind which) {
    return set & saving_alone(which);
}

/* All that a step's memory depends on. */
typedef struct {
    const model_architecture *architecture;
    model_tuning tuning;
    device_settings device;
    frozen_home frozen;
    const optimizer_settings *optimizer; /* NULL for evaluation alone */
    int64_t rows, row_tokens;            /* of a micro-batch */
    layout_shape shape;                  /* its ranks are not read: the plan is that of the fullest trainer */
    int64_t image_size;                  /* for a vision model, whose rows count as one token each */
    bool keeps_results;                  /* as the tape has it */
    bool layers_are_remote;
    sample_shape samples;
    saving_set open; /* left to savings.h; plan_memory goes by `shape` alone */
} plan_inputs;

typedef struct {
    int64_t parameters, trainable, active_parameters;
    int64_t gradient_bytes, frozen_bytes;
    int64_t state_bytes;      /* weights and optimizer state, as a checkpoint holds them */
    int64_t activation_bytes; /* what a pass adds at its peak */
    int64_t device_bytes;     /* at that peak, with what the sample prompts take */
    int64_t held_bytes;       /* what the driver or the system sees as allocated */
    int64_t offloaded_bytes;  /* on the host */
    table_home embedding;     /* where it came to lie, which is not always where the savings ask */
} memory_plan;

/* The layout of the process whose ranks are in `shape`. */
model_layout plan_model_layout(const plan_inputs *inputs);
const objective *plan_objective(const plan_inputs *inputs);
ragged_capacity plan_capacity(const plan_inputs *inputs);
/* How many positions the answers to trainer.sample_prompts may reach. */
int64_t plan_sample_positions(const plan_inputs *inputs);
/* Whether the trainers read one copy of the frozen weights. */
bool plan_shares_frozen(const plan_inputs *inputs);
memory_plan plan_memory(const plan_inputs *inputs);
