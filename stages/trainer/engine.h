/* A model with the buffers to run it. The trainer, the memory plan and `generate` all run this same code. */
#pragma once

#include "models/model.h"
#include "nn/optimizer.h"
#include "wire/batch.h"

typedef struct {
    int64_t tokens;        /* in one forward pass */
    int64_t record_tokens; /* in one record */
} engine_capacity;

typedef enum { PHASE_FORWARD, PHASE_BACKWARD, PHASE_COUNT } phase;

/* What has been done since the tally was last taken. */
typedef struct {
    double loss, flops;
    int64_t rows, tokens, targets;
    double seconds[PHASE_COUNT];
    int64_t peak_bytes[PHASE_COUNT];
} engine_tally;

typedef struct {
    device *device;
    model *model;
    tape tape;
    ragged_batch rows;
    engine_tally tally;
    double phase_start;
} engine;

/* Takes over the device. */
engine *engine_new(const model_config *config, device *on, engine_capacity capacity);
void engine_free(engine *self);
/* Adds the gradient, in `shared` if that is given, and the optimizer's state. */
void engine_prepare_training(engine *self, const optimizer_settings *optimizer, float *shared);

/* Runs a batch in micro-batches of `micro_rows`. With a listener it also runs backward, adding to the gradient, and
 * the last micro-batch tells the listener. */
void engine_run(engine *self, const token_batch *batch, int64_t micro_rows, const gradient_listener *listener);
engine_tally engine_take_tally(engine *self);
