/* One text or a pair, as a classifier reads it. */
#include "tests/unit/text/tokenizers.h"

#define AROUND(type) "{`post_processor`: {`type`: `" type "`, `cls`: [`c`, 2], `sep`: [`s`, 3]}, " LETTERS "}"
#define LETTERS "`model`: {`vocab`: {`a`: 0, `b`: 1, `c`: 2, `s`: 3}, `merges`: []}"

static text_slice slice_from(const char *text) {
    return (text_slice){text, text ? strlen(text) : 0};
}

/* `wanted` has the letter of each token, followed by its type, and then the number of tokens that were cut off. */
static void assert_row(const char *json, const char *first, const char *second, token_limit limit, const char *wanted) {
    tokenizer *self = open_json(json);
    token_encoder *encoder = token_encoder_new(self);
    token_row row = {0};
    buffer shown = {0};
    error err;
    if (token_encode_row(encoder, slice_from(first), slice_from(second), limit, &row, &err)) {
        for (size_t i = 0; i < row.ids.count; i++)
            buffer_print(&shown, "%c%d ", "abcs"[row.ids.items[i]], (int)row.types.items[i]);
        buffer_print(&shown, "-%zu", row.dropped);
        assert_string_equal(shown.items, wanted);
    } else {
        assert_non_null(strstr(err.text, wanted));
    }
    free(shown.items);
    token_row_free(&row);
    token_encoder_free(encoder);
    tokenizer_free(self);
}

TEST(each_post_processor_frames_a_pair) {
    assert_row("{" LETTERS "}", "a", "bb", (token_limit){0}, "a0 b1 b1 -0");
    assert_row(AROUND("BertProcessing"), "a", "b", (token_limit){0}, "c0 a0 s0 b1 s1 -0");
    assert_row(AROUND("BertProcessing"), "", "", (token_limit){0}, "c0 s0 s1 -0");
    assert_row(AROUND("RobertaProcessing"), "a", "b", (token_limit){0}, "c0 a0 s0 s0 b0 s0 -0");
    assert_row(llama, "a", "b", (token_limit){0}, "no usable template for a pair");
    write_json("tokenizer_config.json", "{`model_input_names`: [`input_ids`]}");
    assert_row(AROUND("BertProcessing"), "a", "b", (token_limit){0}, "c0 a0 s0 b0 s0 -0");
}

TEST(a_class_that_is_not_known_keeps_the_types_of_the_file) {
    write_json("tokenizer_config.json", "{`tokenizer_class`: `DPRQuestionEncoderTokenizer`}");
    assert_row(AROUND("BertProcessing"), "a", "b", (token_limit){0}, "c0 a0 s0 b1 s1 -0");
    write_json("tokenizer_config.json", "{`tokenizer_class`: `PreTrainedTokenizerFast`}");
    assert_row(AROUND("BertProcessing"), "a", "b", (token_limit){0}, "c0 a0 s0 b0 s0 -0");
}

TEST(the_longer_text_is_cut_first) {
    const char *bert = AROUND("BertProcessing");
    assert_row(bert, "aab", NULL, (token_limit){.most = 4}, "c0 a0 a0 s0 -1");
    assert_row(bert, "aab", NULL, (token_limit){4, true}, "c0 a0 b0 s0 -1");
    assert_row(bert, "aaaaa", "b", (token_limit){.most = 7}, "c0 a0 a0 a0 s0 b1 s1 -2");
    assert_row(bert, "aaa", "bb", (token_limit){.most = 6}, "c0 a0 a0 s0 b1 s1 -2");
    assert_row(bert, "aaa", "bbb", (token_limit){.most = 6}, "c0 a0 s0 b1 b1 s1 -3");
    assert_row(bert, "a", "b", (token_limit){.most = 2}, "no room for the 3 special tokens");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(each_post_processor_frames_a_pair),
        IN_FOLDER(a_class_that_is_not_known_keeps_the_types_of_the_file),
        IN_FOLDER(the_longer_text_is_cut_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
