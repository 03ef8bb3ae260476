#include "session.h"

#include "formats/run/final_files.h"

bool session_open(inference_session *self, const char *typed, const session_settings *settings, error *err) {
    if (!inference_open(&self->model, typed, err))
        return false;
    const model_source *found = &self->model.source;
    final_files_mention_edits("gradpipe", typed,
                              *found->adapter_folder.text ? found->adapter_folder.text : found->base.folder.text);
    if (self->model.architecture.input == INPUT_PIXELS)
        return !settings->tokenizer || fail(err, ERR_INPUT, "--tokenizer: %s reads images", typed);
    file_path source = self->model.source.companions;
    if ((settings->tokenizer && !model_locate_tokenizer(settings->tokenizer, &source, err)) ||
        !tokenizer_open_adapted(source.text, settings->tokenizer ? NULL : self->model.source.adapter_folder.text,
                                &self->tokenizer, err))
        return false;
    self->encoder = token_encoder_new(self->tokenizer);
    return true;
}

bool session_load(inference_session *self, const session_settings *settings, int64_t most_ids, bool caching,
                  error *err) {
    device *on;
    return device_open_chosen(settings->device, settings->precision, 0, &on, err) &&
           inference_load(&self->model, on, most_ids, caching, err);
}

bool session_check_ids(const inference_session *self, const token_list *ids, error *err) {
    EACH (id, ids)
        if (*id >= self->model.architecture.vocabulary)
            return fail(err, ERR_INPUT, "the prompt has the token id %d, outside the model's vocabulary of %" PRId64,
                        *id, self->model.architecture.vocabulary);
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
