/* Under a pipeline that loses nothing, any text decodes to itself. */
#include "tokenizers.h"

#include <utf8proc.h>

/* Gives the model a token for every byte. */
static tokenizer *open_lossless(const char *parts, uint64_t key) {
    const bool byte_level = strstr(parts, "ByteLevel");
    json_t *model = random_model(key & ~UINT64_C(3), byte_level);
    for (int byte = 0; byte < 256 && byte_level; byte++) {
        buffer spelt = {0};
        alphabet_spell((text_slice){&(char){(char)byte}, 1}, &spelt);
        add_entry(json_object_get(model, "vocab"), spelt.items);
        free(spelt.items);
    }
    /* SentencePiece puts a space after an added token, so only the others get one. */
    return open_assembled(parts, model, json_build(byte_level ? "[{ss sb}]" : "[]", "content", "<s>", "special", true));
}

/* Fragments, and characters of every length from all over Unicode, NUL too. Never U+2581, which stands for a space. */
static buffer random_unicode(uint64_t key) {
    static const uint64_t ends[] = {0x80, 0x800, 0x2581, 0x110000};
    buffer text = {0};
    buffer_append(&text, "", 0);
    for (uint64_t i = 0; i < key % 40; i++) {
        const uint64_t bits = random_bits(key, i);
        const int32_t code = (int32_t)((bits >> 8) % ends[bits % 4]);
        const char *fragment = fragments[(bits >> 8) % COUNT(fragments)];
        uint8_t bytes[4];
        if (bits & 4 && !text_equal(fragment, "▁"))
            buffer_print(&text, "%s", fragment);
        else if (utf8proc_codepoint_valid(code) && code != U'▁')
            buffer_append(&text, bytes, (size_t)utf8proc_encode_char(code, bytes));
    }
    return text;
}

#define BYTE_DECODER ", `decoder`: {`type`: `ByteLevel`}"

TEST(any_text_decodes_to_itself) {
    static const char *const lossless[] = {
        "{" STEPS(BYTE_LEVEL(false, true)) BYTE_DECODER "}",
        "{" STEPS(SPLIT(LLAMA3_REGEX) BYTE_LEVEL(false, false)) BYTE_DECODER "}",
        "{" STEPS(SPLIT(BLOOM_REGEX) BYTE_LEVEL(false, false)) BYTE_DECODER "}",
        "{" STEPS(SPLIT("\\d*|a.") "{`type`: `Punctuation`}," BYTE_LEVEL(false, true)) BYTE_DECODER "}",
        llama,
    };
    for (uint64_t round = 0; round < 4 * COUNT(lossless); round++) {
        tokenizer *self = open_lossless(lossless[round % COUNT(lossless)], random_bits(7, round));
        token_encoder *encoder = token_encoder_new(self);
        for (uint64_t draw = 0; draw < 300; draw++) {
            buffer text = random_unicode(random_bits(round, draw)), decoded = {0};
            token_list ids = {0};
            token_encode(encoder, text.items, text.count, false, &ids);
            tokenizer_decode(self, ids.items, ids.count, &decoded);
            assert_int_equal(decoded.count, text.count);
            assert_memory_equal(decoded.items, text.items, text.count);
            free(ids.items), free(decoded.items), free(text.items);
        }
        token_encoder_free(encoder);
        tokenizer_free(self);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(any_text_decodes_to_itself),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
