#include "session.h"

#include "formats/run/final_files.h"
#include "text/tokenizer/tuned_tokens.h"

const char *session_weights_folder(const inference_session *self) {
    const model_source *source = &self->model.source;
    return *source->adapter_folder.text ? source->adapter_folder.text : source->base.folder.text;
}

static bool check_named_tokenizer(const inference_session *self, error *err) {
    const model_source *source = &self->model.source;
    tuned_tokens tuned = tuned_tokens_read(
        (tuned_source){source->companions.text, source->adapter_folder.text, .base_folder = source->base.folder.text});
    const bool ok = tuned_tokens_check(&tuned, self->tokenizer, err);
    tuned_tokens_free(&tuned);
    if (ok)
        return true;
    const error cause = *err;
    return fail(err, ERR_INPUT, "--tokenizer: %s; leave the flag out", cause.text);
}

bool session_open(inference_session *self, const char *typed, const session_settings *settings, error *err) {
    if (!inference_open(&self->model, typed, err))
        return false;
    if (!frozen_base_choose(&self->model.source, &self->model.architecture, (quantize_choice)settings->quantize, err))
        return wrap(err, "--quantize");
    final_files_mention_edits("gradpipe", typed, session_weights_folder(self));
    if (self->model.architecture.input == INPUT_PIXELS)
        return !settings->tokenizer || fail(err, ERR_INPUT, "--tokenizer: %s reads images", typed);
    self->tokenizer_source = self->model.source.companions;
    self->tokenizer_adapter = settings->tokenizer ? (file_path){0} : self->model.source.adapter_folder;
    if ((settings->tokenizer && !model_locate_tokenizer(settings->tokenizer, &self->tokenizer_source, err)) ||
        !tokenizer_open_adapted(self->tokenizer_source.text, self->tokenizer_adapter.text, &self->tokenizer, err) ||
        (settings->tokenizer && !check_named_tokenizer(self, err)))
        return false;
    self->encoder = token_encoder_new(self->tokenizer);
    return true;
}

bool session_load(inference_session *self, const session_settings *settings, int64_t most_ids, error *err) {
    device *on;
    return device_open_chosen(settings->device, settings->precision, 0, &on, err) &&
           inference_load(&self->model, on, most_ids, err);
}

bool session_check_generates(const inference *asked, const char *typed, error *err) {
    if (asked->architecture.input == INPUT_PIXELS)
        return fail(err, ERR_INPUT, "%s reads images and cannot generate; `gradpipe predict` asks it", typed);
    if (asked->architecture.is_encoder)
        return fail(err, ERR_INPUT, "%s is an encoder, which classifies a text and cannot generate one; %s", typed,
                    asked->tuning.classes ? "`gradpipe predict` asks it" : "train it with run.task = classify");
    return !asked->tuning.classes || fail(err, ERR_INPUT, "%s is a classifier; `gradpipe predict` asks it", typed);
}

bool session_read_sampling(const inference_session *self, bool stops_only, sampling *out, error *err) {
    const model_source *source = &self->model.source;
    const file_path path = path_join(model_source_generation_folder(source), "generation_config.json");
    if (!sampling_read(path_exists(path.text) ? path.text : source->base.config_path.text, stops_only, out, err))
        return false;
    PUSH(&out->stop_ids, tokenizer_end_id(self->tokenizer));
    return true;
}

bool session_chat(inference_session *self, error *err) {
    return self->chat || chat_open(self->tokenizer, &self->chat, err);
}

static bool refuse_id(const inference_session *self, int32_t id, error *err) {
    buffer token = {0};
    buffer_append(&token, "", 0);
    tokenizer_decode(self->tokenizer, &id, 1, &token);
    error_set(err, ERR_INPUT, "the prompt has the token id %d%s, outside the model's vocabulary of %" PRId64 "%s", id,
              token.count ? path_format(" (%.100s)", token.items).text : "", self->model.architecture.vocabulary,
              id < self->tuned_vocabulary ? "; the tuning added that token, so the base has no row for it" : "");
    free(token.items);
    return false;
}

bool session_check_ids(const inference_session *self, const token_list *ids, error *err) {
    EACH (id, ids)
        if (*id >= self->model.architecture.vocabulary)
            return refuse_id(self, *id, err);
    return true;
}

bool session_encode(inference_session *self, const char *text, size_t size, token_list *ids, error *err) {
    if (text_valid_utf8(text, size) < size)
        return fail(err, ERR_INPUT, "the prompt is not valid UTF-8");
    if (tokenizer_begin_id(self->tokenizer) >= 0)
        PUSH(ids, tokenizer_begin_id(self->tokenizer));
    if (!token_encode(self->encoder, text, size, false, ids))
        return token_encoder_refuse(self->encoder, err);
    return session_check_ids(self, ids, err);
}
