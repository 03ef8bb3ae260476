/* Runs calls through the layers that this server holds. Nothing of a call outlasts its answer. */
#pragma once

#include "remote/call.h"

typedef struct {
    model *model;
    tape tape;
    ragged_batch rows;
    /* The call's deep prompts, in the form that blocks take a parameter in. */
    parameter_group prompt_group;
    flat_buffer prompt_flat_buffer;
    parameter prompts;
    const void **last_producers; /* by layer: the producer of its output, which backward skips */
} worker;

/* The weights are allocated and zero. The layout names the layers. The device must outlive the worker. */
worker *worker_new(const model_spec *spec, device *on, ragged_capacity capacity, frozen_home frozen);
void worker_free(worker *self);

/* The call lies within the layers and the capacity, and its outline is checked. `answer` has call_answer_bytes. Returns
 * the operations of the direction that was asked for. */
double worker_answer(worker *self, const call_shape *call, const char *body, char *answer);

/* Tokens a second through one layer, forward. */
double worker_measure_speed(worker *self);
/* What a worker takes of its device at the peak of the largest call. */
int64_t worker_plan_bytes(const model_spec *spec, device_settings on, ragged_capacity capacity, frozen_home frozen);
