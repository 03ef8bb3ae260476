/* A tokenizer.json, with two keys of the target's own: `config`, its tokenizer_config.json, and `text`, to encode.
 * Every id must lie in the vocabulary, and a cut must change none. */
#include "text/tokenizer/tokenizer.h"

#include <oniguruma.h>

#include "tests/fuzz/fuzz.h"
#include "text/chat/chat.h"

/* A thousandth of Oniguruma's own. */
enum { MOST_REGEX_RETRIES = 10000 };

static void use_tokenizer(const tokenizer *self, const char *text, size_t size) {
    token_encoder *encoder = token_encoder_new(self);
    token_list whole = {0}, pieces = {0};
    buffer decoded = {0};
    const bool is_encoded = token_encode(encoder, text, size, false, &whole);
    EACH (id, &whole)
        CHECK(*id >= 0 && *id < tokenizer_size(self));
    const size_t cut = tokenizer_cut(self, text, size - size / 3);
    CHECK(is_encoded == (token_encode(encoder, text, cut, false, &pieces) &&
                         token_encode(encoder, text + cut, size - cut, cut > 0, &pieces)));
    if (is_encoded) {
        CHECK(pieces.count == whole.count);
        CHECK(!whole.count || memcmp(pieces.items, whole.items, whole.count * sizeof *whole.items) == 0);
    }
    for (int32_t id = -1; id < 32; id++)
        PUSH(&whole, id);
    tokenizer_decode(self, whole.items, whole.count, &decoded);
    free(decoded.items);
    free(pieces.items);
    free(whole.items);
    token_encoder_free(encoder);
}

void fuzz_tokenizer(const char *data, size_t size) {
    json_t *root = json_loadb(data, size, JSON_ALLOW_NUL, NULL);
    const json_t *config = json_object_get(root, "config"), *text = json_object_get(root, "text");
    const char *folder = config ? "configured-tokenizer" : "tokenizer";
    if (config)
        fuzz_write_json(folder, "tokenizer_config.json", config);
    onig_set_retry_limit_in_match(MOST_REGEX_RETRIES);
    tokenizer *self;
    chat_template *chat;
    error err = {0};
    if (fuzz_accepted(tokenizer_open(fuzz_write(folder, "tokenizer.json", data, size).text, &self, &err), &err)) {
        use_tokenizer(self, json_is_string(text) ? json_string_value(text) : "", json_string_length(text));
        json_decref(tokenizer_files(self, &(tokenizer_use){"qwen2", 8, 0, true, false}));
        if (config && fuzz_accepted(chat_open(self, &chat, &err), &err))
            chat_free(chat);
        tokenizer_free(self);
    }
    json_decref(root);
}
