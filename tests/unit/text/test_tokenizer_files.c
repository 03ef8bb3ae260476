/* What a tokenizer's files give: the end-of-text id, the files for a model folder, and refusals. */
#include "formats/model_file.h"
#include "tokenizers.h"

/* Also checks that a folder made from the files opens as the same tokenizer. */
static json_t *exported_files(const tokenizer *self) {
    error err;
    file_path copy = scratch_folder();
    json_t *files = tokenizer_files(self, &(tokenizer_use){0}), *file;
    const char *name;
    json_object_foreach (files, name, file) {
        buffer content = {0};
        assert_ok(model_file_content(file, &content, &err) && model_file_write(copy.text, name, &content, &err), &err);
        free(content.items);
    }
    tokenizer *reopened = open_source(copy.text);
    assert_int_equal(tokenizer_fingerprint(reopened), tokenizer_fingerprint(self));
    tokenizer_free(reopened);
    folder_remove(copy.text);
    return files;
}

TEST(bytes_survives_export) {
    tokenizer *self = open_source("bytes");
    json_decref(exported_files(self));
    tokenizer_free(self);
}

static void assert_end_id(int32_t expected, const char *config_way) {
    tokenizer *self = open_source(folder.text);
    assert_int_equal(tokenizer_end_id(self), expected);
    json_t *files = exported_files(self);
    assert_non_null(json_get_text(json_object_get(files, "tokenizer_config.json"), config_way));
    assert_null(json_object_get(files, "config.json"));
    json_decref(files);
    tokenizer_free(self);
}

TEST(the_end_id_comes_from_the_best_source_and_survives_export) {
    write_json("tokenizer.json", "{" MODEL("") "}");
    assert_end_id(-1, "text");
    write_json("tokenizer.json", llama);
    assert_end_id(8, "text");
    write_json("config.json", "{`eos_token_id`: [7, 8]}");
    assert_end_id(7, "text");
    write_json("tokenizer_config.json", "{`tokenizer_class`: `LlamaTokenizer`, `unk_token`: null, `eos_token`: null}");
    assert_end_id(7, "text");
    write_json("tokenizer_config.json", "{`tokenizer_class`: `LlamaTokenizer`, `unk_token`: null}");
    assert_end_id(8, "text");
    write_json("tokenizer_config.json", "{`eos_token`: `</s>`, `model_max_length`: 1000000000000000019884624838656}");
    write_json("special_tokens_map.json", "{`eos_token`: {`content`: `<s>`}}");
    assert_end_id(7, "text");
    write_json("tokenizer_config.json",
               "{`tokenizer_class`: `TokenizersBackend`, `eos_token`: `</s>`, `added_tokens_decoder`: {"
               "`7`: {`content`: `<s>`, `special`: true}, `8`: {`content`: `</s>`, `special`: true}}}");
    assert_end_id(8, "path");
}

TEST(the_fingerprint_follows_the_end_id) {
    tokenizer *before = open_json(llama);
    write_json("config.json", "{`eos_token_id`: 5}");
    tokenizer *after = open_source(folder.text);
    assert_int_not_equal(tokenizer_fingerprint(before), tokenizer_fingerprint(after));
    tokenizer_free(before);
    tokenizer_free(after);
}

TEST(bad_files_are_refused) {
    static const char *const cases[][2] = {
        {"{}", "no model"},
        {"{" MODEL("`a c`") "}", "merge 1: \"c\" is not in vocab"},
        {"{" MODEL("`b a`") "}", "\"ba\" is not in vocab"},
        {"{" MODEL("[`a`, `b`], `a b`") "}", "merge 2"},
        {"{`model`: {`vocab`: {`a`: 0, `b`: 0}, `merges`: []}}", "the id 0"},
        {"{`model`: {`vocab`: {`a`: 4000000000}, `merges`: []}}", "whole number"},
        {"{`model`: {`vocab`: {`a`: 0}, `merges`: [], `unk_token`: `?`}}", "unk_token"},
        {"{" STEPS(SPLIT("(") BYTE_LEVEL(false, false)) ", " MODEL("") "}", "pattern is invalid"},
        {"{" STEPS(BYTE_LEVEL(false, 1)) ", " MODEL("") "}", "use_regex"},
        {"{" STEPS(SPLIT("a") METASPACE("first", true)) ", " MODEL("") "}", "prepend_scheme"},
        {"{`normalizer`: {`type`: `Replace`, `pattern`: {`Regex`: ` `}, `content`: `b`}, " MODEL("") "}", "Replace"},
        {"{`added_tokens`: [{`content`: 1}], " MODEL("") "}", "added token 1"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        error err;
        tokenizer *self;
        write_json("tokenizer.json", cases[i][0]);
        assert_refused(tokenizer_open(folder.text, &self, &err), &err, cases[i][1]);
        assert_non_null(strstr(err.text, "tokenizer.json"));
    }
}

static void open_or_refuse(const json_t *root) {
    error err;
    tokenizer *self;
    assert_ok(json_write_file(path_join(folder.text, "tokenizer.json").text, root, false, &err), &err);
    if (!tokenizer_open(folder.text, &self, &err)) {
        assert_int_equal(err.kind, ERR_INPUT);
        return;
    }
    token_encoder *encoder = token_encoder_new(self);
    token_list ids = {0};
    buffer text = {0};
    token_encode(encoder, "a b<s>x?", 8, false, &ids);
    tokenizer_decode(self, ids.items, ids.count, &text);
    free(text.items);
    free(ids.items);
    token_encoder_free(encoder);
    tokenizer_free(self);
}

static void damage_each_value(json_t *root, json_t *parent, const json_t *wrong_values) {
    const char *key;
    size_t index;
    json_t *value;
    json_array_foreach (parent, index, value)
        damage_each_value(root, value, wrong_values);
    json_object_foreach (parent, key, value) {
        json_incref(value);
        for (size_t i = 0; i < json_array_size(wrong_values); i++) {
            json_object_set(parent, key, json_array_get(wrong_values, i));
            open_or_refuse(root);
        }
        json_object_set_new(parent, key, value);
        damage_each_value(root, value, wrong_values);
    }
}

TEST(no_value_of_the_wrong_kind_crashes) {
    char *text = as_json(llama),
         *steps = as_json("{" STEPS(METASPACE("first", true) "," SPLIT("b+") BYTE_LEVEL(true, true)) "}");
    json_t *root = json_loads(text, 0, NULL), *wrong_values = json_build("[n,i,i,s,s,[],[n],{}]", -1, 99, "", "x");
    json_object_update_new(root, json_loads(steps, 0, NULL));
    damage_each_value(root, root, wrong_values);
    json_decref(wrong_values);
    json_decref(root);
    free(steps);
    free(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_survives_export),
        IN_FOLDER(the_end_id_comes_from_the_best_source_and_survives_export),
        IN_FOLDER(the_fingerprint_follows_the_end_id),
        IN_FOLDER(bad_files_are_refused),
        IN_FOLDER(no_value_of_the_wrong_kind_crashes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
