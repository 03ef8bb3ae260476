#include "generate/inference.h"

#include "models/preprocessor.h"

/* A pass of a batch is long enough for the matmuls to reach their speed. */
enum { CPU_PASS_TOKENS = 2048, GPU_PASS_TOKENS = 8192, SHORT_TEXT_TOKENS = 8 };

static bool read_preprocessor(inference *self, pixel_rule *pixels, error *err) {
    image_preprocessor found;
    if (!preprocessor_read(preprocessor_folder(&self->source), &self->architecture, &found, err))
        return false;
    *pixels = found.pixels;
    const bool ok = preprocessor_framing(&found, &self->framing, err);
    preprocessor_free(&found);
    return ok;
}

bool inference_open(inference *self, const char *typed, error *err) {
    *self = (inference){0};
    if (!model_source_open(typed, NULL, true, &self->source, &self->architecture, err))
        return false;
    model_tuning tuning = model_source_tuning(&self->source);
    if (self->architecture.input == INPUT_PIXELS && !read_preprocessor(self, &tuning.pixels, err))
        return false;
    self->tuning = tuning;
    return self->source.base.has_weights || self->source.base_seed >= 0 ||
           fail(err, ERR_INPUT, "%s has no weights; name a model's folder or a run", typed);
}

model_spec inference_spec(const inference *self) {
    return (model_spec){&self->architecture, .tuning = self->tuning};
}

int64_t inference_context(const inference *self) {
    return self->architecture.max_positions - adapter_prompt_rows(&self->tuning.adapter);
}

static bool check_fit(const inference *self, frozen_home frozen, error *err) {
    device *on = self->device, *counter = device_open_counting(on->settings);
    const model_spec spec = inference_spec(self);
    model_free(model_new(&spec, counter, 1, frozen));
    const int64_t needed = counter->peak_bytes;
    device_free(counter);
    const device_room room = device_find_room(on);
    return needed <= room.bytes || fail(err, ERR_INPUT, "the model's weights need %s of memory, and %s has %s",
                                        figure_bytes(needed).text, room.holder, figure_bytes(room.bytes).text);
}

bool inference_load(inference *self, device *on, int64_t most_ids, error *err) {
    const int64_t prompt_rows = adapter_prompt_rows(&self->tuning.adapter);
    const int64_t tokens = self->framing.size ? architecture_image_tokens(&self->architecture) : prompt_rows + most_ids;
    self->device = on;
    const int64_t batch_tokens = !self->takes_batches        ? 0
                                 : on->traits.has_own_memory ? GPU_PASS_TOKENS
                                                             : CPU_PASS_TOKENS;
    self->most_ids = most_ids;
    self->most_texts = MAX(batch_tokens / SHORT_TEXT_TOKENS, 1);
    const model_spec spec = inference_spec(self);
    const frozen_home frozen = frozen_base_home(&self->source, &self->architecture);
    if (!on->counting && !(model_check_device(&self->architecture, on, err) &&
                           model_check_base(&spec, &self->source, err) && check_fit(self, frozen, err)))
        return false;
    self->model = model_new(&spec, on, tokens, frozen);
    const ragged_capacity sizes = {MAX(tokens, batch_tokens), tokens, prompt_rows, .image_size = self->framing.size};
    ragged_init(&self->rows, on, model_capacity(&self->architecture, sizes));
    self->device_logits = device_take(on, self->most_texts * model_outputs(self->model) * (int64_t)sizeof(float));
    self->logits = NEW_ARRAY(float, self->most_texts *model_outputs(self->model));
    self->tape = (tape){on, &self->rows, .gradient_scale = 1};
    return model_start(self->model, &self->source, 0, err);
}

static void unload(inference *self) {
    tape_free(&self->tape);
    ragged_free(&self->rows);
    model_free(self->model);
    free(self->logits);
    self->model = NULL;
}

bool inference_make_room(inference *self, int64_t most_ids, error *err) {
    if (most_ids <= self->most_ids)
        return true;
    /* A device keeps its memory until it is closed. */
    const device_settings settings = self->device->settings;
    unload(self);
    device_free(self->device);
    self->device = NULL;
    device *on;
    return device_open(settings, &on, err) && inference_load(self, on, MIN(2 * most_ids, inference_context(self)), err);
}

bool inference_outline(inference *self, const char *typed, error *err) {
    return inference_open(self, typed, err) &&
           inference_load(self, device_open_counting((device_settings){.table = "ref", .threads = 1}), 1, err);
}

void inference_close(inference *self) {
    if (self->model)
        unload(self);
    device_free(self->device);
    architecture_free(&self->architecture);
    model_source_free(&self->source);
}

static const float *run_loaded(inference *self) {
    op_logits(&self->tape, blocks_forward(&self->model->blocks, &self->tape), &self->model->output,
              self->device_logits);
    tape_forget(&self->tape, NULL);
    device_read(self->device, self->logits, self->device_logits,
                self->rows.shape.targets * model_outputs(self->model) * (int64_t)sizeof(float));
    return self->logits;
}

const float *inference_image_logits(inference *self, const uint8_t *pixels) {
    ragged_load_image(&self->rows, self->device, pixels);
    return run_loaded(self);
}

bool inference_pass_fits(const inference *self, int64_t texts, int64_t ids) {
    const ragged_capacity *room = &self->rows.capacity;
    return texts <= self->most_texts && ids + texts * room->prompt_rows <= room->tokens;
}

const float *inference_batch_logits(inference *self, const data_batch *batch) {
    batch_targets targets = {0};
    for (int64_t record = 0; record < batch->record_count; record++) {
        targets_add(&targets, batch_record_length(batch, record) - 1, 0, 1);
        targets_end_record(&targets);
    }
    const int64_t end =
        ragged_load(&self->rows, self->device, batch, &targets, (batch_place){0}, 0, batch->record_count);
    CHECK(end == batch->record_count && end <= self->most_texts);
    targets_free(&targets);
    return run_loaded(self);
}
