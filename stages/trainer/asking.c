#include "asking.h"

bool asking_open(asking *self, const char *typed, const asking_settings *settings, error *err) {
    if (!inference_open(&self->model, typed, err))
        return false;
    if (self->model.config.images)
        return !settings->tokenizer || fail(err, ERR_INPUT, "--tokenizer: %s reads images", typed);
    file_path source = self->model.source.companions;
    if ((settings->tokenizer && !model_locate_tokenizer(settings->tokenizer, &source, err)) ||
        !tokenizer_open(source.text, &self->tokenizer, err))
        return false;
    self->encoder = token_encoder_new(self->tokenizer);
    return true;
}

bool asking_load(asking *self, const asking_settings *settings, int64_t most_ids, bool caching, error *err) {
    device *on;
    return device_open_chosen(settings->device, settings->precision, 0, &on, err) &&
           inference_load(&self->model, on, most_ids, caching, err);
}

bool asking_check_ids(const asking *self, const token_list *ids, error *err) {
    EACH (id, ids)
        if (*id >= self->model.config.vocabulary)
            return fail(err, ERR_INPUT, "the prompt has the token id %d, outside the model's vocabulary of %" PRId64,
                        *id, self->model.config.vocabulary);
    return true;
}

bool asking_encode(asking *self, const char *text, size_t size, token_list *ids, error *err) {
    if (text_valid_utf8(text, size) < size)
        return fail(err, ERR_INPUT, "the prompt is not valid UTF-8");
    if (tokenizer_begin_id(self->tokenizer) >= 0)
        PUSH(ids, tokenizer_begin_id(self->tokenizer));
    if (!token_encode(self->encoder, text, size, false, ids))
        return token_encoder_refuse(self->encoder, err);
    return asking_check_ids(self, ids, err);
}
