#include "served_model.h"

#include "admission.h"
#include "compute/choice.h"
#include "models/frozen_base.h"

static ragged_capacity capacity(const served_model *self) {
    return (ragged_capacity){self->settings->max_tokens, self->settings->max_tokens,
                             .prompt_rows = self->settings->max_prompt_len};
}

static model_spec spec_for(const served_model *self, layer_range layers) {
    return (model_spec){&self->architecture,
                        model_source_tuning(&self->source),
                        {.savings.recomputed_layers = self->settings->recompute ? ALL_LAYERS : 0, .served = layers}};
}

bool served_model_open(served_model *self, const server_settings *settings, error *err) {
    *self = (served_model){.settings = settings};
    const model_architecture *architecture = &self->architecture;
    if (!model_source_open(self->settings->model, NULL, true, &self->source, &self->architecture, err))
        return blame(err, "run.model");
    if (architecture->input != INPUT_TOKENS)
        return fail_key(err, "run.model", "is a %s, and only language models are served", architecture->family->type);
    if (!architecture_check_remote(architecture, err))
        return blame(err, "run.model");
    if (*self->source.adapter_folder.text)
        return fail_key(err, "run.model", "is an adapter; serve its base, %s", self->source.base_name.text);
    if (self->settings->span.end > architecture->layers)
        return fail_key(err, "blocks", "is %s, and the model has %" PRId64 " layers", self->settings->blocks,
                        architecture->layers);
    if (!frozen_base_choose(&self->source, architecture, (quantize_choice)settings->quantize, err))
        return blame(err, "quantize");
    self->frozen = frozen_base_home(&self->source, &self->architecture);
    return fingerprint_sample(architecture, &self->source, self->settings->seed, &self->fingerprint, err) ||
           blame(err, "run.model");
}

call_shape served_model_largest_call(const served_model *self) {
    const server_settings *settings = self->settings;
    return admission_largest_call(layer_count(settings->span), self->architecture.width, settings->max_tokens,
                                  settings->max_prompt_len);
}

int64_t served_model_queue_bytes(const served_model *self) {
    const call_shape largest = served_model_largest_call(self);
    return admission_plan_bytes(&largest, self->settings->queue);
}

/* Layers may differ in size, so a server that has yet to choose needs room for the largest span. */
static int64_t plan_bytes(const served_model *self, const device *on) {
    const server_settings *settings = self->settings;
    const int64_t last_end = settings->chooses ? self->architecture.layers : settings->span.end;
    int64_t most = 0;
    for (layer_range span = settings->span; span.end <= last_end; span.first++, span.end++) {
        const model_spec spec = spec_for(self, span);
        const int64_t bytes = worker_plan_bytes(&spec, on->settings, capacity(self), self->frozen);
        most = MAX(most, bytes);
    }
    return most;
}

bool served_model_check_fit(const served_model *self, device *on, int64_t *bytes, error *err) {
    if (!model_check_device(&self->architecture, on, err))
        return blame(err, "run.device");
    const device_room room = device_find_room(on);
    *bytes = plan_bytes(self, on);
    if (*bytes > room.bytes)
        return fail_key(
            err, "blocks", "%" PRId64 " layers need %s, and %s has %s; take fewer, or lower server.max_tokens%s",
            layer_count(self->settings->span), figure_bytes(*bytes).text, room.holder, figure_bytes(room.bytes).text,
            self->settings->recompute ? "" : ", or set server.recompute = true");
    const int64_t left = memory_total_bytes() - (on->traits.has_own_memory ? 0 : *bytes);
    return served_model_queue_bytes(self) <= left ||
           fail_key(err, "queue",
                    "%" PRId64 " calls and their answers need %s, and this machine has %s for them; "
                    "lower it, or server.max_tokens",
                    self->settings->queue, figure_bytes(served_model_queue_bytes(self)).text, figure_bytes(left).text);
}

bool served_model_load(served_model *self, device *on, layer_range layers, worker **out, error *err) {
    const model_spec spec = spec_for(self, layers);
    *out = worker_new(&spec, on, capacity(self), self->frozen);
    return (model_start((*out)->model, &self->source, self->settings->seed, err) &&
            fingerprint_hash(&self->fingerprint, &self->architecture, &self->source, layers, err)) ||
           blame(err, "run.model");
}
