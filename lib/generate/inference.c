#include "generate/inference.h"

#include "models/preprocessor.h"

bool inference_open(inference *self, const char *typed, error *err) {
    *self = (inference){0};
    if (!model_source_open(typed, NULL, true, &self->source, &self->config, err))
        return false;
    if (self->config.images && !(preprocessor_read(self->source.base.folder.text, &self->config, err) &&
                                 image_framing_read(self->config.preprocessor, 0, &self->framing, err)))
        return false;
    if (self->config.saved_classes)
        model_config_classify(&self->config, self->config.saved_classes);
    return self->source.base.has_weights || self->source.base_seed >= 0 ||
           fail(err, ERR_INPUT, "%s has no weights; name a model's folder or a run", typed);
}

int64_t inference_context(const inference *self) {
    return self->config.max_positions - adapter_prompt_rows(&self->config.adapter);
}

static bool check_fit(const inference *self, frozen_home frozen, error *err) {
    device *on = self->device, *counter = device_open_counting(on->settings);
    model_free(model_new(&self->config, counter, 1, frozen));
    const int64_t needed = counter->peak_bytes;
    device_free(counter);
    gpu_facts gpu;
    if (on->gpu)
        on->gpu->describe(on, &gpu);
    const int64_t room = on->gpu ? gpu.free_bytes + on->held_bytes : memory_total_bytes();
    return needed <= room ||
           fail(err, ERR_INPUT, "the model's weights need %s of memory, and %s has %s", figure_bytes(needed).text,
                on->gpu ? gpu.name : "this machine", figure_bytes(room).text);
}

bool inference_load(inference *self, device *on, int64_t most_ids, bool caching, error *err) {
    const int64_t prompt_rows = adapter_prompt_rows(&self->config.adapter), tokens = prompt_rows + most_ids;
    self->device = on;
    self->most_ids = most_ids;
    self->config.frozen = true;
    const frozen_home frozen = {.type = model_source_type(&self->source)};
    if (!on->counting && !(model_check_device(&self->config, on, err) &&
                           model_check_base(&self->config, &self->source, err) && check_fit(self, frozen, err)))
        return false;
    self->model = model_new(&self->config, on, tokens, frozen);
    ragged_init(&self->rows, on, (ragged_capacity){tokens, tokens, prompt_rows, .image_size = self->framing.size});
    self->rows.caching = caching;
    self->rows.logits = device_take(on, model_outputs(&self->config) * (int64_t)sizeof(float));
    self->logits = NEW_ARRAY(float, model_outputs(&self->config));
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
    const bool caching = self->rows.caching;
    unload(self);
    device_free(self->device);
    self->device = NULL;
    device *on;
    return device_open(settings, &on, err) &&
           inference_load(self, on, MIN(2 * most_ids, inference_context(self)), caching, err);
}

bool inference_outline(inference *self, const char *typed, error *err) {
    return inference_open(self, typed, err) &&
           inference_load(self, device_open_counting((device_settings){.table = "ref", .threads = 1}), 1, false, err);
}

void inference_close(inference *self) {
    if (self->model)
        unload(self);
    device_free(self->device);
    model_config_free(&self->config);
}

static const float *run_loaded(inference *self) {
    blocks_forward(&self->model->blocks, &self->tape);
    device_read(self->device, self->logits, self->rows.logits, model_outputs(&self->config) * (int64_t)sizeof(float));
    return self->logits;
}

const float *inference_logits(inference *self, const int32_t *ids, int64_t count, int64_t known) {
    ragged_load_text(&self->rows, self->device, ids, count, known);
    return run_loaded(self);
}

const float *inference_image_logits(inference *self, const uint8_t *pixels) {
    ragged_load_images(&self->rows, self->device, pixels, NULL, 1);
    return run_loaded(self);
}
