/* run.add_tokens: more special tokens for the tokenizer. The trainer gives the model their rows. */
#include "loader.h"

static bool check_tokens(const loader *self, error *err) {
    const text_list *tokens = &self->settings.add_tokens;
    if (!self->tokenizer)
        return fail(err, ERR_INPUT, "needs a tokenizer to add them to; set run.tokenizer");
    EACH (token, tokens) {
        if (!**token || text_valid_utf8(*token, strlen(*token)) < strlen(*token))
            return fail(err, ERR_INPUT, "has a token that is empty, or is not valid UTF-8");
        for (char *const *earlier = tokens->items; earlier < token; earlier++)
            if (text_equal(*earlier, *token))
                return fail(err, ERR_INPUT, "has %s twice", *token);
    }
    return true;
}

bool loader_add_tokens(loader *self, error *err) {
    const text_list *tokens = &self->settings.add_tokens;
    if (!tokens->count)
        return true;
    const int32_t size_before = self->tokenizer ? tokenizer_size(self->tokenizer) : 0;
    if (!check_tokens(self, err) || !tokenizer_extend(&self->tokenizer, tokens, err))
        return blame(err, "run.add_tokens");
    json_t *ids = json_array();
    EACH (token, tokens)
        json_array_append_new(ids, json_integer(tokenizer_token_id(self->tokenizer, *token)));
    const int32_t size = tokenizer_size(self->tokenizer);
    self->added_tokens = json_build("{so si si}", "ids", ids, "size_before", size_before, "size", size);
    self->vocabulary = MAX(self->vocabulary, size);
    return true;
}

bool loader_adds_token(const loader *self, int32_t id) {
    EACH (token, &self->settings.add_tokens)
        if (tokenizer_token_id(self->tokenizer, *token) == id)
            return true;
    return false;
}
