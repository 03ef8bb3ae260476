#include "text/tokenizer/tuned_tokens.h"

#include "formats/model_folder.h"
#include "formats/vocab_file.h"
#include "text/tokenizer/pipeline.h"

/* NULL if there is none. A fault in its files is for whoever encodes with it to report. */
static tokenizer *open_if_any(const char *folder, const char *adapter_folder) {
    tokenizer *found = NULL;
    if (folder && *folder && path_exists(vocab_file_or_tokenizer(folder).text))
        tokenizer_open_adapted(folder, adapter_folder, &found, &(error){0});
    return found;
}

/* An export names the BOS and the end-of-text, which may make added tokens of them. */
static bool keeps(const tokenizer *other, const tokenizer *own, const char *token) {
    const int32_t id = tokenizer_token_id(own, token);
    return tokenizer_token_id(other, token) == id &&
           (added_content(&other->added, id).text || id == own->begin_id || id == own->end_id);
}

static text_list added_by_run(const char *folder) {
    json_t *record = model_folder_record(folder);
    const char *value = json_get_text(json_object_get(record, "identity"), "run.add_tokens");
    const text_list tokens = value ? text_split(value, ',') : (text_list){0};
    json_decref(record);
    return tokens;
}

static text_list added_beyond(const tokenizer *own, const tokenizer *base) {
    text_list tokens = {0};
    for (int32_t id = 0; id < own->size; id++) {
        const text_slice content = added_content(&own->added, id);
        if (!content.text || memchr(content.text, '\0', content.size))
            continue;
        char *token = text_format("%.*s", (int)content.size, content.text);
        if (base && keeps(base, own, token))
            free(token);
        else
            PUSH(&tokens, token);
    }
    return tokens;
}

tuned_tokens tuned_tokens_read(tuned_source source) {
    const bool is_whole = !source.is_continued && !(source.adapter_folder && *source.adapter_folder);
    tuned_tokens found = {.tokens = is_whole && source.folder ? added_by_run(source.folder) : (text_list){0}};
    if (is_whole && !found.tokens.count)
        return found;
    found.own = open_if_any(source.folder, source.adapter_folder);
    if (!found.own || is_whole)
        return found;
    tokenizer *base = source.is_continued ? NULL : open_if_any(source.base_folder, NULL);
    found.tokens = added_beyond(found.own, base);
    tokenizer_free(base);
    return found;
}

void tuned_tokens_free(tuned_tokens *self) {
    tokenizer_free(self->own);
    text_list_free(&self->tokens);
}

text_list tuned_tokens_lacked(const tuned_tokens *self, const tokenizer *other) {
    text_list lacked = {0};
    EACH (token, &self->tokens)
        if (self->own && tokenizer_token_id(self->own, *token) >= 0 && !keeps(other, self->own, *token))
            PUSH(&lacked, text_copy(*token));
    return lacked;
}

bool tuned_tokens_check(const tuned_tokens *self, const tokenizer *other, error *err) {
    text_list lacked = tuned_tokens_lacked(self, other);
    const bool ok = !lacked.count;
    if (!ok) {
        const char *token = lacked.items[0];
        const int32_t id = tokenizer_token_id(self->own, token), given = tokenizer_token_id(other, token);
        error_set(err, ERR_INPUT, "the weights were tuned with the added token %.100s as id %d, and this tokenizer %s",
                  token, id, given < 0 || given == id ? "lacks it" : path_format("gives it the id %d", given).text);
    }
    text_list_free(&lacked);
    return ok;
}
