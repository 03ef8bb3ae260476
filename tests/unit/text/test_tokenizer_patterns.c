/* The regular expressions that are written out as code, against the engine that the reference uses. */
#include "tokenizers.h"

#include "text/tokenizer/parts/splitter.h"

static void list_piece(void *context, text_slice piece) {
    buffer_print(context, "[%.*s]", (int)piece.size, piece.text);
}

static void assert_same_pieces(const splitter *written, const splitter *compiled, uint64_t key) {
    buffer text = random_text(key, 1 + key % 12), have = {0}, want = {0};
    splitter_run(written, slice_of(&text), list_piece, &have);
    splitter_run(compiled, slice_of(&text), list_piece, &want);
    assert_string_equal(have.items, want.items);
    free(text.items);
    free(have.items);
    free(want.items);
}

TEST(written_patterns_split_as_oniguruma_does) {
    const char *const regexes[] = {GPT2_REGEX,  LLAMA3_REGEX, QWEN_REGEX, QWEN3_5_REGEX,
                                   O200K_REGEX, TEKKEN_REGEX, BLOOM_REGEX};
    unicode_prepare();
    for (size_t i = 0; i < COUNT(regexes); i++) {
        error err;
        splitter written = {0}, compiled = {0};
        char *disguised = text_format("(?:%s)", regexes[i]);
        assert_ok(splitter_seek(&written, (text_slice){regexes[i], strlen(regexes[i])}, false, &err), &err);
        assert_ok(splitter_seek(&compiled, (text_slice){disguised, strlen(disguised)}, false, &err), &err);
        assert_true(written.pattern && compiled.regex);
        for (uint64_t round = 0; round < 5000; round++)
            assert_same_pieces(&written, &compiled, random_bits(i, round));
        splitter_free(&compiled);
        free(disguised);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(written_patterns_split_as_oniguruma_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
