/* What the tests of the tokenizer share: parts of a tokenizer.json, a folder to open them from, and random text.
 * JSON is written here with ` for the double quote. */
#pragma once

#include "tests/unit/unit.h"

#include "base/random.h"
#include "text/tokenizer/tokenizer.h"
#include "text/unicode.h"

#define GPT2_REGEX "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define GROUPING(digits)                                                 \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|" digits \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define LLAMA3_REGEX GROUPING("\\p{N}{1,3}")
#define QWEN_REGEX GROUPING("\\p{N}")
#define QWEN3_5_REGEX                                                           \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}" \
    "| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPERS "[^\\r\\n\\p{L}\\p{N}]?[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWERS "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define BY_CASE(ending, digits)                                              \
    UPPERS "*" LOWERS "+" ending "|" UPPERS "+" LOWERS "*" ending "|" digits \
           "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define O200K_REGEX BY_CASE("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "\\p{N}{1,3}")
#define TEKKEN_REGEX BY_CASE("", "\\p{N}")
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

static const char llama[] __attribute__((unused)) =
    "{" PREPEND ", `added_tokens`: [{`content`: `<s>`, `normalized`: false}, {`content`: `</s>`, `special`: true}],"
    "`post_processor`: {`type`: `TemplateProcessing`, `special_tokens`: {`<s>`: {`ids`: [7]}},"
    "  `single`: [{`SpecialToken`: {`id`: `<s>`}}, {`Sequence`: {`id`: `A`}}]},"
    "`decoder`: {`type`: `Sequence`, `decoders`: [{`type`: `Replace`, `pattern`: {`String`: `▁`}, `content`: ` `},"
    "  {`type`: `ByteFallback`}, {`type`: `Fuse`}, {`type`: `Strip`, `content`: ` `, `start`: 1, `stop`: 0}]},"
    "`model`: {`type`: `BPE`, `byte_fallback`: true, `fuse_unk`: true, `unk_token`: `<unk>`, `merges`: [`▁ a`],"
    "  `vocab`: {`<unk>`: 0, `<0xC3>`: 1, `<0xA9>`: 2, `▁`: 3, `a`: 4, `b`: 5, `▁a`: 6}}}";

static file_path folder; /* of the test that runs IN_FOLDER */

static inline int make_folder(void **state __attribute__((unused))) {
    folder = scratch_folder();
    return 0;
}

static inline int remove_folder(void **state __attribute__((unused))) {
    folder_remove(folder.text);
    return 0;
}

static inline char *as_json(const char *text) {
    buffer json = {0};
    for (; *text; text++)
        buffer_print(&json, *text == '\\' ? "\\%c" : "%c", *text == '`' ? '"' : *text);
    return json.items;
}

static inline void write_json(const char *name, const char *text) {
    error err;
    char *json = as_json(text);
    assert_ok(file_replace(path_join(folder.text, name).text, json, strlen(json), false, &err), &err);
    free(json);
}

static inline tokenizer *open_source(const char *source) {
    error err;
    tokenizer *opened;
    assert_ok(tokenizer_open(source, &opened, &err), &err);
    return opened;
}

static inline tokenizer *open_json(const char *text) {
    write_json("tokenizer.json", text);
    return open_source(folder.text);
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, make_folder, remove_folder)

static const char *const fragments[] = {
    "a",      "b",      "e",      "s",      "S",   "ll",  "ſ", "'", "'re", " ",  " ",  " ",  "  ", "\n",
    "\r\n",   "\t",     "\u00a0", "1",      "234", "²",   ".", "(", "_",   "。", "中", "文", "é",  "\u0301",
    "\u0323", "\u1100", "\u1161", "\u212b", "▁",   "<s>", "<", ">", "😀",   "/",  "ǅ",  "ʰ",
};

static inline buffer random_text(uint64_t key, size_t fragment_count) {
    buffer text = {0};
    for (size_t i = 0; i < fragment_count; i++)
        buffer_print(&text, "%s", fragments[random_bits(key, i) % COUNT(fragments)]);
    return text;
}

static inline void add_entry(json_t *vocab, const char *name) {
    if (!json_object_get(vocab, name))
        json_object_set_new(vocab, name, json_integer((json_int_t)json_object_size(vocab)));
}

/* Merges a share of the neighbouring characters of a random text, so that merges cross every kind of border. */
static inline json_t *random_model(uint64_t key, bool byte_level) {
    json_t *vocab = json_object(), *merges = json_array();
    buffer text = random_text(key, 400), spelt = {0};
    for (int byte = 0; byte < 256; byte++)
        add_entry(vocab, path_format("<0x%02X>", byte).text);
    if (byte_level)
        alphabet_spell(slice_of(&text), &spelt);
    else
        unicode_replace(slice_of(&text), ' ', U'▁', &spelt);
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

/* The pipeline in `parts`, around a model and a list of added tokens, which are taken over. */
static inline tokenizer *open_assembled(const char *parts, json_t *model, json_t *added_tokens) {
    error err;
    char *text = as_json(parts);
    json_t *root = json_loads(text, 0, NULL);
    assert_non_null(root);
    json_object_set_new(root, "model", model);
    json_object_set_new(root, "added_tokens", added_tokens);
    assert_ok(json_write_file(path_join(folder.text, "tokenizer.json").text, root, false, &err), &err);
    json_decref(root);
    free(text);
    return open_source(folder.text);
}
