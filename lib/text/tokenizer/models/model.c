#include "text/tokenizer/models/model.h"

#include "base/text.h"

token_model_kind token_model_kind_of(const json_t *root) {
    static const char *const types[] = {"BPE", "WordPiece", "Unigram"};
    const json_t *model = json_object_get(root, "model");
    const char *type = json_get_text(model, "type");
    for (size_t i = 0; i < COUNT(types); i++)
        if (text_equal(type, types[i]))
            return (token_model_kind)i;
    if (type)
        return TOKEN_MODEL_OTHER;
    if (json_is_array(json_object_get(model, "vocab")))
        return TOKEN_MODEL_UNIGRAM;
    return json_object_get(model, "max_input_chars_per_word") && !json_object_get(model, "merges")
               ? TOKEN_MODEL_WORDPIECE
               : TOKEN_MODEL_BPE;
}

bool token_model_check(const json_t *root, error *err) {
    const json_t *model = json_object_get(root, "model");
    const token_model_kind kind = token_model_kind_of(root);
    if (!json_is_object(model))
        return fail(err, ERR_INPUT, "there is no model");
    if (kind == TOKEN_MODEL_OTHER)
        return fail(err, ERR_INPUT, "the model %.60s is not supported, only BPE, WordPiece and Unigram",
                    json_get_text(model, "type"));
    return kind != TOKEN_MODEL_BPE || bpe_check(model, err);
}

static bool read_vocabulary(vocabulary *out, json_t *entries, error *err) {
    const char *key;
    json_t *value;
    json_object_foreach (entries, key, value) {
        json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
        if (id < 0 || id >= VOCABULARY_ID_LIMIT)
            return fail(err, ERR_INPUT, "the id of \"%s\" in vocab is not a whole number below %d", key,
                        VOCABULARY_ID_LIMIT);
        if (vocabulary_text(out, (int32_t)id).text)
            return fail(err, ERR_INPUT, "two entries of vocab have the id %d", (int)id);
        vocabulary_add(out, (text_slice){key, strlen(key)}, (int32_t)id);
    }
    return out->entries.count > 0 || fail(err, ERR_INPUT, "vocab is empty");
}

bool token_model_read(token_model *self, const json_t *root, bool byte_level, error *err) {
    const json_t *model = json_object_get(root, "model");
    self->kind = token_model_kind_of(root);
    if (self->kind == TOKEN_MODEL_UNIGRAM)
        return unigram_read(&self->unigram, model, &self->vocabulary, err) || wrap(err, "the model Unigram");
    if (!read_vocabulary(&self->vocabulary, json_object_get(model, "vocab"), err))
        return false;
    if (self->kind == TOKEN_MODEL_WORDPIECE)
        return wordpiece_read(&self->wordpiece, model, &self->vocabulary, err) || wrap(err, "the model WordPiece");
    return bpe_read(&self->bpe, model, &self->vocabulary, byte_level, err);
}

void token_model_free(token_model *self) {
    vocabulary_free(&self->vocabulary);
    bpe_free(&self->bpe);
    wordpiece_free(&self->wordpiece);
    unigram_free(&self->unigram);
}

void token_model_scratch_free(token_model_scratch *scratch) {
    bpe_scratch_free(&scratch->bpe);
    free(scratch->lattice.items);
}

void token_model_encode(const token_model *self, text_slice word, token_model_scratch *scratch, token_list *out) {
    if (self->kind == TOKEN_MODEL_BPE)
        bpe_encode(&self->bpe, word, &scratch->bpe, out);
    else if (self->kind == TOKEN_MODEL_WORDPIECE)
        wordpiece_encode(&self->wordpiece, word, out);
    else
        unigram_encode(&self->unigram, word, &scratch->lattice, out);
}
