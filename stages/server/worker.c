#include "worker.h"

#include <math.h>

#include "base/clock.h"

worker *worker_new(const model_spec *spec, device *on, ragged_capacity capacity, frozen_home frozen) {
    worker *self = NEW(worker);
    self->model = model_new(spec, on, capacity.record_tokens, frozen);
    self->tape = (tape){.device = on, .rows = &self->rows, .gradient_scale = 1};
    ragged_init(&self->rows, on, capacity);
    const dtype type = on->settings.precision.matrices;
    const int64_t rows = layer_count(spec->layout.served) * capacity.prompt_rows;
    self->prompt_flat_buffer.values = device_take(on, dtype_bytes(type, rows * spec->architecture->width));
    self->prompt_flat_buffer.gradient = device_take(on, rows * spec->architecture->width * (int64_t)sizeof(float));
    self->prompts = (parameter){&self->prompt_group,
                                &self->prompt_flat_buffer,
                                0,
                                rows,
                                spec->architecture->width,
                                type,
                                .whole_rows = rows,
                                .whole_columns = spec->architecture->width};
    self->last_producers = NEW_ARRAY(const void *, spec->architecture->layers);
    return self;
}

void worker_free(worker *self) {
    free(self->last_producers);
    ragged_free(&self->rows);
    tape_free(&self->tape);
    model_free(self->model);
    free(self);
}

/* The deep prompt of the call's layer number `index`, or its gradient. */
static device_array prompt_array(const worker *self, const call_shape *call, int64_t index, bool gradient) {
    const dtype type = gradient ? DTYPE_F32 : self->prompts.type;
    const int64_t count = call->prompt_rows * call->width;
    char *all = gradient ? (char *)self->prompt_flat_buffer.gradient : self->prompt_flat_buffer.values;
    return (device_array){self->tape.device, dtype_at(type, all, index * count), type, count};
}

static size_t block_of(const worker *self, int64_t layer) {
    return self->model->first_layer + (size_t)layer;
}

static void take_prompts(worker *self, const call_shape *call, const char *packed) {
    for (int64_t index = 0; index < layer_count(call->layers); index++) {
        block *each = &self->model->blocks.items[block_of(self, call->layers.first + index)];
        each->deep_prompts = call->prompt_rows ? &self->prompts : NULL;
        each->deep_prompt_row = index * call->prompt_rows;
        if (call->prompt_rows)
            call_unpack(packed + index * call_prompt_bytes(call), call->type, prompt_array(self, call, index, false));
    }
}

static void run_backward(worker *self, const call_shape *call, tensor *out, const char *packed_gradient) {
    tape *t = &self->tape;
    device_zero(t->device, self->prompt_flat_buffer.gradient,
                layer_count(call->layers) * call->prompt_rows * call->width * (int64_t)sizeof(float));
    call_unpack(packed_gradient, call->type, tensor_array(t->device, out, tape_grad(t, out, &(bool){0})));
    t->flops = 0;
    tape_unwind(t, 0);
}

double worker_answer(worker *self, const call_shape *call, const char *body, char *answer) {
    tape *t = &self->tape;
    const int32_t *offsets = (const int32_t *)body;
    const char *input = body + call_outline_bytes(call);
    const int64_t tensor_bytes = call_tensor_bytes(call);
    ragged_load_outline(&self->rows, t->device, offsets, call->records,
                        call->trains ? (const uint32_t *)offsets + call->records + 1 : NULL, call->prompt_rows);
    take_prompts(self, call, input + (1 + call->backward) * tensor_bytes);
    t->recording = call->backward;
    t->masks = call->trains;
    t->flops = 0;
    activation *gradient = NULL;
    tensor *x = blocks_enter(t, call->width, &gradient);
    const tensor like = *x;
    call_unpack(input, call->type, tensor_array(t->device, x, x->data));
    t->skipped_producer = call->backward ? self->last_producers[call->layers.end - 1] : NULL;
    x = blocks_run(&self->model->blocks, t, block_of(self, call->layers.first), block_of(self, call->layers.end), x);
    t->skipped_producer = NULL;
    self->last_producers[call->layers.end - 1] = x->producer;
    if (!call->backward) {
        call_pack(tensor_array(t->device, x, x->data), call->type, answer);
        tape_forget(t, NULL);
        return t->flops;
    }
    run_backward(self, call, x, input + tensor_bytes);
    call_pack(tensor_array(t->device, &like, gradient), call->type, answer);
    device_release(t->device, gradient, like.bytes);
    for (int64_t index = 0; call->prompt_rows && index < layer_count(call->layers); index++)
        call_pack(prompt_array(self, call, index, true), call->type,
                  answer + tensor_bytes + index * call_prompt_bytes(call));
    return t->flops;
}

/* Zeros, in records of equal length. */
static void answer_dummy_call(worker *self, call_shape call) {
    call.type = self->tape.device->activation_type;
    call.width = self->model->architecture->width;
    int32_t *body = allocate(1, (size_t)call_body_bytes(&call));
    char *answer = allocate(1, (size_t)call_answer_bytes(&call));
    for (int64_t record = 0; record <= call.records; record++)
        body[record] = (int32_t)(record * call.tokens / call.records);
    worker_answer(self, &call, (const char *)body, answer);
    free(body);
    free(answer);
}

double worker_measure_speed(worker *self) {
    enum { TRIALS = 3, RECORD_TOKENS = 128 };
    const int64_t first = self->model->layout.served.first;
    const int64_t tokens = MIN(self->rows.capacity.tokens, self->tape.device->traits.wants_long_passes ? 4096 : 256);
    double least_seconds = INFINITY;
    for (int trial = 0; trial < TRIALS; trial++) {
        const double start = clock_seconds();
        answer_dummy_call(self, (call_shape){{first, first + 1}, .tokens = tokens, divide_up(tokens, RECORD_TOKENS)});
        least_seconds = fmin(least_seconds, clock_seconds() - start);
    }
    return (double)tokens / MAX(least_seconds, 1e-9);
}

/* Buffers are sized for the capacity, so one token takes as much as the most. */
int64_t worker_plan_bytes(const model_spec *spec, device_settings on, ragged_capacity capacity, frozen_home frozen) {
    device *counter = device_open_counting(on);
    worker *planned = worker_new(spec, counter, capacity, frozen);
    answer_dummy_call(planned, (call_shape){spec->layout.served, true, true, .tokens = 1, 1});
    const int64_t bytes = counter->held_bytes;
    worker_free(planned);
    device_free(counter);
    return bytes;
}
