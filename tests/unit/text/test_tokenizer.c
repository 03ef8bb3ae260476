/* Encoding and decoding, on tokenizers that are small enough to work out by hand. */
#include "tokenizers.h"

static void assert_ids(const tokenizer *self, const char *text, const char *expected) {
    token_encoder *encoder = token_encoder_new(self);
    token_list ids = {0};
    buffer shown = {0};
    token_encode(encoder, text, strlen(text), false, &ids);
    buffer_append(&shown, "", 0);
    EACH (id, &ids)
        buffer_print(&shown, "%s%d", shown.count ? " " : "", *id);
    assert_string_equal(shown.items, expected);
    free(shown.items);
    free(ids.items);
    token_encoder_free(encoder);
}

static void assert_decodes(const tokenizer *self, const int32_t *ids, size_t count, const char *expected) {
    buffer out = {0};
    buffer_print(&out, " ");
    tokenizer_decode(self, ids, count, &out);
    assert_string_equal(out.items + 1, expected);
    free(out.items);
}

TEST(bytes_is_built_in) {
    tokenizer *self = open_source("bytes");
    assert_int_equal(tokenizer_size(self), 257);
    assert_int_equal(tokenizer_begin_id(self), -1);
    assert_int_equal(tokenizer_end_id(self), 256);
    assert_ids(self, "é <|", "195 169 32 60 124");
    assert_decodes(self, (int32_t[]){32, 195, 169, 127, 173, 256, 257, -1}, 8, " é\x7f\xad<|endoftext|>");
    assert_int_equal(tokenizer_cut(self, "aéé\xff!\xc3", 8), 1);
    tokenizer_free(self);
}

TEST(sentencepiece_encodes_and_decodes) {
    tokenizer *self = open_json(llama);
    assert_int_equal(tokenizer_size(self), 9);
    assert_int_equal(tokenizer_begin_id(self), 7);
    assert_ids(self, "a é<s>b??", "6 3 1 2 7 3 5 0");
    assert_decodes(self, (int32_t[]){99, 6, 3, 1, 2, 7, 6}, 7, "a é<s> a");
    assert_decodes(self, (int32_t[]){3, 1}, 2, "\xc3");
    assert_decodes(self, NULL, 0, "");
    tokenizer_free(self);
}

TEST(merges_have_two_spellings) {
    const char *const files[] = {"{" MODEL("`#version: 0.2`, `a b`") "}", "{" MODEL("[`a`, `b`]") "}"};
    for (size_t i = 0; i < COUNT(files); i++) {
        tokenizer *self = open_json(files[i]);
        assert_ids(self, "aab?b", "0 2 1");
        tokenizer_free(self);
    }
}

/* The regex comes after ByteLevel, so that it gives up inside a word that the encoder would remember. */
TEST(a_regex_that_gives_up_does_so_each_time_and_spoils_no_other_text) {
    tokenizer *self =
        open_json("{" STEPS(BYTE_LEVEL(false, false) "," SPLIT("b|(a*)*\\1c") "{`type`: `Digits`}") "," MODEL("") "}");
    token_encoder *encoder = token_encoder_new(self);
    token_list ids = {0};
    for (int round = 0; round < 2; round++)
        assert_false(token_encode(encoder, "bbaaaaaaaaaaaaaaaaaaaaaaaaaa1c", 30, false, &ids));
    ids.count = 0;
    assert_true(token_encode(encoder, "ab", 2, false, &ids));
    assert_int_equal(ids.count, 2);
    free(ids.items);
    token_encoder_free(encoder);
    tokenizer_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_is_built_in),
        IN_FOLDER(sentencepiece_encodes_and_decodes),
        IN_FOLDER(merges_have_two_spellings),
        IN_FOLDER(a_regex_that_gives_up_does_so_each_time_and_spoils_no_other_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
