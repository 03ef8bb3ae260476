/* What the `tokenize` command does not show: cuts, decoding, the special ids, and the files for a model folder.
 * JSON is written here with ` for the double quote. */
#include "unit.h"

#include <utf8proc.h>

#include "base/random.h"
#include "text/splitter.h"
#include "text/tokenizer.h"

#define GPT2_REGEX "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define GROUPING(digits)                                                 \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|" digits \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define LLAMA3_REGEX GROUPING("\\p{N}{1,3}")
#define QWEN_REGEX GROUPING("\\p{N}")
#define BLOOM_REGEX " ?[^(\\s|[.,!?…。，、\u0964\u06D4\u060C])]+"

#define STEPS(list) "`pre_tokenizer`: {`type`: `Sequence`, `pretokenizers`: [" list "]}"
#define SPLIT(regex) "{`type`: `Split`, `pattern`: {`Regex`: `" regex "`}, `behavior`: `Isolated`}, "
#define BYTE_LEVEL(prefix, regex) "{`type`: `ByteLevel`, `add_prefix_space`: " #prefix ", `use_regex`: " #regex "}"
#define METASPACE(scheme, split) \
    "{`type`: `Metaspace`, `replacement`: `▁`, `prepend_scheme`: `" scheme "`, `split`: " #split "}"
#define NFC "`normalizer`: {`type`: `NFC`}, "
#define PREPEND                                                                                  \
    "`normalizer`: {`type`: `Sequence`, `normalizers`: [{`type`: `Prepend`, `prepend`: `▁`}, " \
    "{`type`: `Replace`, `pattern`: {`String`: ` `}, `content`: `▁`}]}"
#define MODEL(merges) "`model`: {`vocab`: {`a`: 0, `b`: 1, `ab`: 2}, `merges`: [" merges "]}"

static const char llama[] =
    "{" PREPEND ", `added_tokens`: [{`content`: `<s>`, `normalized`: false}, {`content`: `</s>`, `special`: true}],"
    "`post_processor`: {`type`: `TemplateProcessing`, `special_tokens`: {`<s>`: {`ids`: [7]}},"
    "  `single`: [{`SpecialToken`: {`id`: `<s>`}}, {`Sequence`: {`id`: `A`}}]},"
    "`decoder`: {`type`: `Sequence`, `decoders`: [{`type`: `Replace`, `pattern`: {`String`: `▁`}, `content`: ` `},"
    "  {`type`: `ByteFallback`}, {`type`: `Fuse`}, {`type`: `Strip`, `content`: ` `, `start`: 1, `stop`: 0}]},"
    "`model`: {`type`: `BPE`, `byte_fallback`: true, `fuse_unk`: true, `unk_token`: `<unk>`, `merges`: [`▁ a`],"
    "  `vocab`: {`<unk>`: 0, `<0xC3>`: 1, `<0xA9>`: 2, `▁`: 3, `a`: 4, `b`: 5, `▁a`: 6}}}";

static file_path folder;

static int make_folder(void **state __attribute__((unused))) {
    folder = scratch_folder();
    return 0;
}

static int remove_folder(void **state __attribute__((unused))) {
    folder_remove(folder.text);
    return 0;
}

static char *as_json(const char *text) {
    buffer json = {0};
    for (; *text; text++)
        buffer_print(&json, *text == '\\' ? "\\%c" : "%c", *text == '`' ? '"' : *text);
    return json.items;
}

static void write_json(const char *name, const char *text) {
    error err;
    char *json = as_json(text);
    assert_ok(file_replace(path_join(folder.text, name).text, json, strlen(json), false, &err), &err);
    free(json);
}

static tokenizer *open_source(const char *source) {
    error err;
    tokenizer *opened;
    assert_ok(tokenizer_open(source, &opened, &err), &err);
    return opened;
}

static tokenizer *open_json(const char *text) {
    write_json("tokenizer.json", text);
    return open_source(folder.text);
}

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

/* Also checks that a folder made from the files opens as the same tokenizer. */
static json_t *exported_files(const tokenizer *self) {
    error err;
    file_path copy = scratch_folder();
    json_t *files = tokenizer_files(self), *file;
    const char *name;
    json_object_foreach (files, name, file) {
        buffer content = {0};
        if (json_get_text(file, "path"))
            assert_ok(file_read(json_get_text(file, "path"), &content, &err), &err);
        else
            buffer_print(&content, "%s", json_get_text(file, "text"));
        assert_ok(file_replace(path_join(copy.text, name).text, content.items, content.count, false, &err), &err);
        free(content.items);
    }
    tokenizer *reopened = open_source(copy.text);
    assert_int_equal(tokenizer_fingerprint(reopened), tokenizer_fingerprint(self));
    tokenizer_free(reopened);
    folder_remove(copy.text);
    return files;
}

TEST(bytes_is_built_in) {
    tokenizer *self = open_source("bytes");
    assert_int_equal(tokenizer_size(self), 257);
    assert_int_equal(tokenizer_begin_id(self), -1);
    assert_int_equal(tokenizer_end_id(self), 256);
    assert_ids(self, "é <|", "195 169 32 60 124");
    assert_decodes(self, (int32_t[]){32, 195, 169, 127, 173, 256, 257, -1}, 8, " é\x7f\xad<|endoftext|>");
    assert_int_equal(tokenizer_cut(self, "aéé\xff!\xc3", 8), 1);
    json_decref(exported_files(self));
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
    write_json("config.json", "{`eos_token_id`: [5, 8]}");
    assert_end_id(5, "text");
    write_json("tokenizer_config.json", "{`tokenizer_class`: `LlamaTokenizer`, `eos_token`: null}");
    assert_end_id(5, "text");
    write_json("special_tokens_map.json", "{`eos_token`: {`content`: `<s>`}}");
    assert_end_id(7, "path");
    write_json("tokenizer_config.json", "{`eos_token`: `a`, `model_max_length`: 1000000000000000019884624838656}");
    assert_end_id(4, "text");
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

static const char *const fragments[] = {
    "a",  "b",      "e",      "s",      "S",      "ll",     "ſ", "'",   "'re", " ", " ",  " ",  "  ",
    "\n", "\r\n",   "\t",     "\u00a0", "1",      "234",    "²", ".",   "(",   "_", "。", "中", "文",
    "é",  "\u0301", "\u0323", "\u1100", "\u1161", "\u212b", "▁", "<s>", "<",   ">", "😀",
};

static buffer random_text(uint64_t key, size_t fragment_count) {
    buffer text = {0};
    for (size_t i = 0; i < fragment_count; i++)
        buffer_print(&text, "%s", fragments[random_bits(key, i) % COUNT(fragments)]);
    return text;
}

static void list_piece(void *context, text_span piece) {
    buffer_print(context, "[%.*s]", (int)piece.size, piece.text);
}

static void assert_same_pieces(const splitter *written, const splitter *compiled, uint64_t key) {
    buffer text = random_text(key, 1 + key % 12), have = {0}, want = {0};
    splitter_run(written, span_of(&text), list_piece, &have);
    splitter_run(compiled, span_of(&text), list_piece, &want);
    assert_string_equal(have.items, want.items);
    free(text.items);
    free(have.items);
    free(want.items);
}

TEST(written_patterns_split_as_oniguruma_does) {
    const char *const regexes[] = {GPT2_REGEX, LLAMA3_REGEX, QWEN_REGEX, BLOOM_REGEX};
    unicode_prepare();
    for (size_t i = 0; i < COUNT(regexes); i++) {
        error err;
        splitter written = {0}, compiled = {0};
        char *disguised = text_format("(?:%s)", regexes[i]);
        assert_ok(splitter_seek(&written, (text_span){regexes[i], strlen(regexes[i])}, false, &err), &err);
        assert_ok(splitter_seek(&compiled, (text_span){disguised, strlen(disguised)}, false, &err), &err);
        assert_true(written.pattern && compiled.regex);
        for (uint64_t round = 0; round < 5000; round++)
            assert_same_pieces(&written, &compiled, random_bits(i, round));
        splitter_free(&compiled);
        free(disguised);
    }
}

static void add_entry(json_t *vocab, const char *name) {
    if (!json_object_get(vocab, name))
        json_object_set_new(vocab, name, json_integer((json_int_t)json_object_size(vocab)));
}

/* Merges a share of the neighbouring characters of a random text, so that merges cross every kind of border. */
static json_t *random_model(uint64_t key, bool byte_level) {
    json_t *vocab = json_object(), *merges = json_array();
    buffer text = random_text(key, 400), spelt = {0};
    for (int byte = 0; byte < 256; byte++)
        add_entry(vocab, path_format("<0x%02X>", byte).text);
    if (byte_level)
        alphabet_spell(span_of(&text), &spelt);
    else
        unicode_replace(span_of(&text), ' ', U'▁', &spelt);
    char left[8] = "a", right[8], both[16];
    for (size_t at = 0, end = 0; at < spelt.count; at = end, memcpy(left, right, sizeof left)) {
        unicode_next(spelt.items, &end);
        *stpncpy(right, spelt.items + at, end - at) = '\0';
        stpcpy(stpcpy(both, left), right);
        if (text_equal(left, "\n") || text_equal(right, "\n"))
            continue;
        add_entry(vocab, left);
        add_entry(vocab, right);
        add_entry(vocab, both);
        json_array_append_new(merges, json_build("[ss]", left, right));
    }
    free(text.items);
    free(spelt.items);
    return json_build("{so,so,sb}", "vocab", vocab, "merges", merges, "byte_fallback", key % 4 != 3);
}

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
    error err;
    char *text = as_json(parts);
    json_t *root = json_loads(text, 0, NULL);
    assert_non_null(root);
    json_object_set_new(root, "model", random_model(key, strstr(parts, "ByteLevel")));
    json_object_set_new(root, "added_tokens", random_added_tokens(key, added_count));
    assert_ok(json_write_file(path_join(folder.text, "tokenizer.json").text, root, false, &err), &err);
    json_decref(root);
    free(text);
    return open_source(folder.text);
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
    "{" STEPS(SPLIT(BLOOM_REGEX) BYTE_LEVEL(false, false)) "}",
    "{" STEPS("{`type`: `Digits`, `individual_digits`: true}," BYTE_LEVEL(false, true)) "}",
    "{" STEPS("{`type`: `Punctuation`, `behavior`: `Contiguous`}," BYTE_LEVEL(false, true) "," SPLIT(
        "[0-9][0-9]") "{`type`: `Digits`}") "}",
    "{" STEPS("{`type`: `Punctuation`, `behavior`: `MergedWithPrevious`}," METASPACE("always", false)) "}",
    "{" PREPEND "}",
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

/* Gives the model a token for every byte. */
static tokenizer *open_lossless(const char *parts, uint64_t key) {
    error err;
    char *text = as_json(parts);
    json_t *root = json_loads(text, 0, NULL), *model = random_model(key & ~UINT64_C(3), strstr(parts, "ByteLevel"));
    for (int byte = 0; byte < 256 && strstr(parts, "ByteLevel"); byte++) {
        buffer spelt = {0};
        alphabet_spell((text_span){&(char){(char)byte}, 1}, &spelt);
        add_entry(json_object_get(model, "vocab"), spelt.items);
        free(spelt.items);
    }
    json_object_set_new(root, "model", model);
    /* SentencePiece puts a space after an added token, so only the others get one. */
    json_object_set_new(root, "added_tokens",
                        json_build(strstr(parts, "ByteLevel") ? "[{ss sb}]" : "[]", "content", "<s>", "special", true));
    assert_ok(json_write_file(path_join(folder.text, "tokenizer.json").text, root, false, &err), &err);
    json_decref(root);
    free(text);
    return open_source(folder.text);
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

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, make_folder, remove_folder)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_is_built_in),
        IN_FOLDER(sentencepiece_encodes_and_decodes),
        IN_FOLDER(merges_have_two_spellings),
        IN_FOLDER(the_end_id_comes_from_the_best_source_and_survives_export),
        IN_FOLDER(the_fingerprint_follows_the_end_id),
        IN_FOLDER(bad_files_are_refused),
        IN_FOLDER(no_value_of_the_wrong_kind_crashes),
        cmocka_unit_test(written_patterns_split_as_oniguruma_does),
        IN_FOLDER(pieces_give_the_ids_of_the_whole),
        IN_FOLDER(any_text_decodes_to_itself),
        IN_FOLDER(ordinary_text_can_be_cut),
        IN_FOLDER(an_unknown_regex_allows_no_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
