/* A text that is cut where tokenizer_cut says gives the ids of the whole, under every kind of pipeline. */
#include "tokenizers.h"

static json_t *random_added_tokens(uint64_t key, size_t count) {
    static const char *const contents[] = {"<s>", "  ", "a b", "é", "\n", "中文", "1", "."};
    json_t *tokens = json_array();
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = random_bits(key, i);
        json_array_append_new(tokens,
                              json_build("{ss,sb,sb,sb,sb}", "content", contents[bits % COUNT(contents)], "lstrip",
                                         (bits >> 8) % 5 == 0, "rstrip", (bits >> 16) % 5 == 0, "single_word",
                                         (bits >> 24) % 3 == 0, "normalized", (bits >> 32) % 2 == 0));
    }
    return tokens;
}

static tokenizer *open_random(const char *parts, uint64_t key, size_t added_count) {
    return open_assembled(parts, random_model(key, strstr(parts, "ByteLevel")), random_added_tokens(key, added_count));
}

/* Offers the text one more byte at a time, so that every cut is taken. Returns their number. */
static size_t assert_pieces_equal_whole(const tokenizer *self, const buffer *text) {
    token_encoder *encoder = token_encoder_new(self);
    token_list whole = {0}, pieces = {0};
    token_encode(encoder, text->items, text->count, false, &whole);
    size_t start = 0, cuts = 0;
    for (size_t end = 0; end <= text->count; end++) {
        size_t cut = tokenizer_cut(self, text->items + start, end - start);
        token_encode(encoder, text->items + start, cut, start > 0, &pieces);
        start += cut;
        cuts += cut > 0;
    }
    token_encode(encoder, text->items + start, text->count - start, start > 0, &pieces);
    assert_int_equal(pieces.count, whole.count);
    assert_memory_equal(pieces.items, whole.items, whole.count * sizeof *whole.items);
    free(whole.items);
    free(pieces.items);
    token_encoder_free(encoder);
    return cuts;
}

static const char *const pipelines[] = {
    "{" STEPS(BYTE_LEVEL(false, true)) "}",
    "{" NFC STEPS(BYTE_LEVEL(true, true)) "}",
    "{" STEPS(BYTE_LEVEL(true, false)) "}",
    "{" STEPS(SPLIT(LLAMA3_REGEX) BYTE_LEVEL(false, false)) "}",
    "{" NFC STEPS(SPLIT(QWEN_REGEX) BYTE_LEVEL(false, false)) "}",
    "{" STEPS(SPLIT(QWEN3_5_REGEX) BYTE_LEVEL(false, false)) "}",
    "{" STEPS(SPLIT(O200K_REGEX) BYTE_LEVEL(false, false)) "}",
    "{" STEPS(SPLIT(TEKKEN_REGEX) BYTE_LEVEL(false, false)) "}",
    "{" STEPS(SPLIT(BLOOM_REGEX) BYTE_LEVEL(false, false)) "}",
    "{" STEPS("{`type`: `Digits`, `individual_digits`: true}," BYTE_LEVEL(false, true)) "}",
    "{" STEPS("{`type`: `Punctuation`, `behavior`: `Contiguous`}," BYTE_LEVEL(false, true) "," SPLIT(
        "[0-9][0-9]") "{`type`: `Digits`}") "}",
    "{" STEPS("{`type`: `Punctuation`, `behavior`: `MergedWithPrevious`}," METASPACE("always", false)) "}",
    "{" PREPEND "}",
    "{`normalizer`: {`type`: `Replace`, `pattern`: {`String`: ` `}, `content`: `▁`}, "
    "`pre_tokenizer`: {`type`: `Split`, `pattern`: {`String`: ` `}, `behavior`: `MergedWithPrevious`}}",
    "{" STEPS(METASPACE("first", false)) "}",
    "{" STEPS(METASPACE("always", true)) "}",
    "{" NFC STEPS(METASPACE("never", false)) "}",
};

TEST(pieces_give_the_ids_of_the_whole) {
    for (size_t i = 0; i < COUNT(pipelines); i++) {
        for (uint64_t round = 0; round < 16; round++) {
            tokenizer *self = open_random(pipelines[i], random_bits(i, round), round % 5);
            buffer text = random_text(random_bits(round, i), 4000);
            assert_true(assert_pieces_equal_whole(self, &text) > 50);
            free(text.items);
            tokenizer_free(self);
        }
    }
}

TEST(ordinary_text_can_be_cut) {
    const char *const texts[] = {" anarchism originated as a term of abuse", "中文字符。\n中文字符。\n中文字符。\n"};
    for (size_t i = 0; i < COUNT(pipelines); i++) {
        tokenizer *self = open_random(pipelines[i], 0, 0);
        for (size_t j = 0; j < COUNT(texts); j++)
            assert_true(tokenizer_cut(self, texts[j], strlen(texts[j])) > 0);
        tokenizer_free(self);
    }
}

TEST(an_unknown_regex_allows_no_cut) {
    tokenizer *self = open_random("{" STEPS(SPLIT("a.*b") BYTE_LEVEL(false, true)) "}", 0, 0);
    assert_int_equal(tokenizer_cut(self, "a few words\nand more", 20), 0);
    tokenizer_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(pieces_give_the_ids_of_the_whole),
        IN_FOLDER(ordinary_text_can_be_cut),
        IN_FOLDER(an_unknown_regex_allows_no_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
