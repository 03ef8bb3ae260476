#include "engine.h"

#include "base/clock.h"

engine *engine_new(const model_config *config, device *on, engine_capacity capacity) {
    engine *self = NEW(engine);
    self->device = on;
    self->model = model_new(config, on, capacity.record_tokens);
    self->tape = (tape){.device = on, .capacity = capacity.tokens};
    ragged_init(&self->rows, on, capacity.tokens, capacity.record_tokens);
    return self;
}

void engine_free(engine *self) {
    ragged_free(&self->rows);
    tape_free(&self->tape);
    model_free(self->model);
    device_free(self->device);
    free(self);
}

void engine_prepare_training(engine *self, const optimizer_settings *optimizer, float *shared) {
    parameters_allocate(&self->model->parameters, PLANE_GRADIENT, shared);
    optimizer_allocate(optimizer, &self->model->parameters);
}

static void begin_phase(engine *self) {
    self->device->peak_bytes = self->device->used_bytes;
    self->phase_start = clock_seconds();
}

static void end_phase(engine *self, phase which) {
    self->tally.seconds[which] += clock_seconds() - self->phase_start;
    self->tally.peak_bytes[which] = MAX(self->tally.peak_bytes[which], self->device->peak_bytes);
}

static void forward(engine *self, const token_batch *batch, int64_t first_row, int64_t end_row) {
    begin_phase(self);
    ragged_load(&self->rows, self->device, batch->input_ids, batch->labels, batch->records + batch->rows[first_row],
                batch->rows[end_row] - batch->rows[first_row]);
    if (self->rows.targets)
        span_forward(&self->model->blocks, &self->tape, &self->rows);
    self->tally.targets += self->rows.targets;
    end_phase(self, PHASE_FORWARD);
}

static void backward(engine *self, const gradient_listener *listener) {
    begin_phase(self);
    span_backward(&self->model->blocks, &self->tape, listener);
    end_phase(self, PHASE_BACKWARD);
}

void engine_run(engine *self, const token_batch *batch, int64_t micro_rows, const gradient_listener *listener) {
    self->tape.recording = listener != NULL;
    int64_t row = 0;
    do { /* once even without rows, for the listener's sake */
        int64_t end = MIN(row + micro_rows, batch->row_count);
        forward(self, batch, row, end);
        if (listener)
            backward(self, end == batch->row_count ? listener : NULL);
        row = end;
    } while (row < batch->row_count);
    self->tally.rows += batch->row_count;
    self->tally.tokens += batch->token_count;
}

engine_tally engine_take_tally(engine *self) {
    engine_tally tally = self->tally;
    tally.flops = self->tape.flops * (self->tape.recording ? 3 : 1);
    device_read(self->device, &tally.loss, self->rows.loss, sizeof tally.loss);
    device_zero(self->device, self->rows.loss, sizeof tally.loss);
    self->tally = (engine_tally){0};
    self->tape.flops = 0;
    return tally;
}
