/* A tokenizer.json, with keys of the target's own: `config`, its tokenizer_config.json; `text`, to encode; and
 * `vocab.txt`, to be read in its place. What is no JSON is read as a vocab.txt too. Every id must lie in the
 * vocabulary, a cut must change none, and a row must keep its limit. */
#include "text/tokenizer/tokenizer.h"

#include <oniguruma.h>

#include "tests/fuzz/fuzz.h"
#include "text/chat/chat.h"

/* A thousandth of Oniguruma's own. */
enum { MOST_REGEX_RETRIES = 10000 };

/* `whole` has the ids of `text`, which is also the second text of a pair. */
static void check_row(const tokenizer *self, token_encoder *encoder, text_slice text, const token_list *whole,
                      bool is_pair, token_limit limit) {
    token_row row = {0};
    error err = {0};
    if (fuzz_accepted(token_encode_row(encoder, text, is_pair ? text : (text_slice){0}, limit, &row, &err), &err)) {
        CHECK(row.types.count == row.ids.count && (!limit.most || row.ids.count <= limit.most));
        CHECK(row.lengths[0] + row.lengths[1] + row.dropped == whole->count * (1 + is_pair));
        for (size_t i = 0; i < row.ids.count; i++)
            CHECK(row.ids.items[i] >= 0 && row.ids.items[i] < tokenizer_size(self) && row.types.items[i] >= 0);
        for (size_t which = 0; which < 2; which++) {
            const size_t kept = row.lengths[which], skipped = limit.keeps_end ? whole->count - kept : 0;
            for (size_t i = 0; i < kept; i++)
                CHECK(row.ids.items[row.starts[which] + i] == whole->items[skipped + i]);
        }
    }
    token_row_free(&row);
}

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
        const token_limit limit = {size % 16, size & 16};
        check_row(self, encoder, (text_slice){text, size}, &whole, false, limit);
        check_row(self, encoder, (text_slice){text, size}, &whole, true, limit);
    }
    for (int32_t id = -1; id < 32; id++)
        PUSH(&whole, id);
    tokenizer_decode(self, whole.items, whole.count, &decoded);
    free(decoded.items);
    free(pieces.items);
    free(whole.items);
    token_encoder_free(encoder);
}

/* Each set of files has a folder of its own, so that none is left over from an earlier input. */
static void use_file(const char *name, text_slice content, const json_t *config, text_slice text) {
    const file_path folder = path_format("%s%s", config ? "configured-" : "", name);
    if (config)
        fuzz_write_json(folder.text, "tokenizer_config.json", config);
    tokenizer *self;
    chat_template *chat;
    error err = {0};
    if (!fuzz_accepted(tokenizer_open(fuzz_write(folder.text, name, content.text, content.size).text, &self, &err),
                       &err))
        return;
    use_tokenizer(self, text.text, text.size);
    json_decref(tokenizer_files(self, &(tokenizer_use){"qwen2", 8, 0, true, false}));
    json_decref(tokenizer_files(self, &(tokenizer_use){"bert", 8, 0, false, true}));
    if (config && fuzz_accepted(chat_open(self, &chat, &err), &err))
        chat_free(chat);
    tokenizer_free(self);
}

static text_slice string_at(const json_t *root, const char *key) {
    const json_t *value = json_object_get(root, key);
    return (text_slice){json_is_string(value) ? json_string_value(value) : "", json_string_length(value)};
}

void fuzz_tokenizer(const char *data, size_t size) {
    static const char usual[] = "Ab aé, 中 [SEP]abb";
    json_t *root = json_loadb(data, size, JSON_ALLOW_NUL, NULL);
    const json_t *config = json_object_get(root, "config");
    const text_slice whole = {data, size}, lines = string_at(root, "vocab.txt"), text = string_at(root, "text");
    onig_set_retry_limit_in_match(MOST_REGEX_RETRIES);
    if (lines.size)
        use_file("vocab.txt", lines, config, text);
    else
        use_file("tokenizer.json", whole, config, text);
    if (!root)
        use_file("vocab.txt", whole, NULL, (text_slice){usual, sizeof usual - 1});
    json_decref(root);
}
