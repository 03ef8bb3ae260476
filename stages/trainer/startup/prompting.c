/* What a trainer needs in order to generate text. The tokenizer is the loader's choice. */
#include "stages/trainer/commands/session.h"
#include "startup.h"

bool trainer_open_tokenizer(trainer *self, tokenizer **out, error *err) {
    const json_t *fact = stage_fact(self->stage, "tokenizer");
    const char *source = json_get_text(fact, "source");
    if (!source)
        return fail(err, ERR_INPUT, "text needs a tokenizer, and the loader's fact `tokenizer` names no source");
    if (!tokenizer_open_adapted(source, json_get_flag(fact, "is_own") ? self->source.adapter_folder.text : NULL, out,
                                err))
        return false;
    text_list added = {0};
    size_t index;
    const json_t *token;
    json_array_foreach (json_object_get(fact, "add_tokens"), index, token)
        if (json_is_string(token))
            PUSH(&added, text_copy(json_string_value(token)));
    const bool ok = !added.count || tokenizer_extend(out, &added, err);
    text_list_free(&added);
    return ok;
}

bool trainer_open_samples(trainer *self, error *err) {
    if (!self->settings.samples.prompts)
        return true;
    if (self->tuning.classes)
        return fail_key(err, "sample_prompts", "is for a language model, and this run trains a classifier");
    if (self->settings.remote.endpoints.count)
        return fail_key(err, "sample_prompts",
                        "cannot go with trainer.remote, since generating needs a KV cache and servers keep none");
    inference_session session = {.model = {self->source, self->architecture, .tuning = self->tuning}};
    sampling rules;
    if (!trainer_open_tokenizer(self, &session.tokenizer, err) || !session_read_sampling(&session, true, &rules, err))
        return blame(err, "sample_prompts");
    const sample_reading how = {session.tokenizer, json_get_flag(stage_fact(self->stage, "tokenizer"), "has_chats"),
                                self->architecture.vocabulary, inference_context(&session.model), rules.stop_ids};
    return samples_open(&self->samples, &self->settings.samples, how, err);
}
