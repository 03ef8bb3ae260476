#include "text/tokenizer/settings/encoder_classes.h"

#include "text/tokenizer/pipeline.h"

static json_t *bert_parts(const json_t *settings, const json_t *root __attribute__((unused)), error *err) {
    json_t *unknown = companion_token_text(json_object_get(settings, "unk_token"));
    json_t *strips = json_object_get(settings, "strip_accents");
    bool lowers = true, spaces_chinese = true;
    if (!part_flag(settings, "do_lower_case", &lowers, err) || !part_flag(settings, "strip_accents", &(bool){0}, err) ||
        !part_flag(settings, "tokenize_chinese_chars", &spaces_chinese, err))
        return NULL;
    json_t *normalizing =
        json_build("{ss sb sb sO? sb}", "type", "BertNormalizer", "clean_text", true, "handle_chinese_chars",
                   spaces_chinese, "strip_accents", strips, "lowercase", lowers);
    json_t *model = json_build("{sO* ss si}", "unk_token", unknown, "continuing_subword_prefix", "##",
                               "max_input_chars_per_word", 100);
    return json_build("{so s{ss} s{ss ss sb} so}", "normalizer", normalizing, "pre_tokenizer", "type",
                      "BertPreTokenizer", "decoder", "type", "WordPiece", "prefix", "##", "cleanup", true, "model",
                      model);
}

static json_t *byte_level(bool prefixed) {
    return json_build("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space", prefixed, "trim_offsets", true,
                      "use_regex", true);
}

static json_t *roberta_parts(const json_t *settings, const json_t *root __attribute__((unused)), error *err) {
    bool prefixed = false;
    if (!part_flag(settings, "add_prefix_space", &prefixed, err))
        return NULL;
    return json_build("{sn so so s{sn sn sb sb}}", "normalizer", "pre_tokenizer", byte_level(prefixed), "decoder",
                      byte_level(true), "model", "dropout", "unk_token", "byte_fallback", false, "ignore_merges",
                      false);
}

static json_t *xlm_roberta_parts(const json_t *settings, const json_t *root, error *err) {
    bool prefixed = true;
    if (!part_flag(settings, "add_prefix_space", &prefixed, err))
        return NULL;
    json_t *metaspace = json_build("{ss ss ss sb}", "type", "Metaspace", "replacement", "▁", "prepend_scheme",
                                   prefixed ? "always" : "never", "split", true);
    return json_build("{sO? s{ss s[{ss} O]} so s{si sb}}", "normalizer",
                      part_find(root, "normalizer", "normalizers", "Precompiled"), "pre_tokenizer", "type", "Sequence",
                      "pretokenizers", "type", "WhitespaceSplit", metaspace, "decoder", metaspace, "model", "unk_id", 3,
                      "byte_fallback", false);
}

static json_t *special_item(const json_t *token, int type) {
    return json_build("{s{sO si}}", "SpecialToken", "id", json_array_get(token, 0), "type_id", type);
}

static json_t *text_item(const char *name, int type) {
    return json_build("{s{ss si}}", "Sequence", "id", name, "type_id", type);
}

/* `rest` is what a pair has after the first text's closing token, and is taken over. */
static json_t *template_of(const json_t *opening, const json_t *closing, json_t *rest) {
    json_t *single = json_build("[ooo]", special_item(opening, 0), text_item("A", 0), special_item(closing, 0));
    json_t *pair = json_copy(single), *specials = json_object();
    json_array_extend(pair, rest);
    json_decref(rest);
    const json_t *const tokens[] = {opening, closing};
    for (size_t i = 0; i < COUNT(tokens); i++) {
        json_t *text = json_array_get(tokens[i], 0);
        json_object_set_new(
            specials, json_string_value(text),
            json_build("{sO s[O] s[O]}", "id", text, "ids", json_array_get(tokens[i], 1), "tokens", text));
    }
    return json_build("{ss so so so}", "type", "TemplateProcessing", "single", single, "pair", pair, "special_tokens",
                      specials);
}

static json_t *bert_frame(const json_t *settings __attribute__((unused)), json_t *opening, json_t *closing) {
    return template_of(opening, closing, json_build("[oo]", text_item("B", 1), special_item(closing, 1)));
}

static json_t *roberta_frame(const json_t *settings, json_t *opening, json_t *closing) {
    return json_build("{ss sO sO sb sb}", "type", "RobertaProcessing", "sep", closing, "cls", opening, "trim_offsets",
                      !json_is_false(json_object_get(settings, "trim_offsets")), "add_prefix_space",
                      json_get_flag(settings, "add_prefix_space"));
}

static json_t *xlm_roberta_frame(const json_t *settings __attribute__((unused)), json_t *opening, json_t *closing) {
    return template_of(opening, closing,
                       json_build("[ooo]", special_item(closing, 0), text_item("B", 0), special_item(closing, 0)));
}

const class_pipeline bert_pipeline = {TOKEN_MODEL_WORDPIECE, "cls_token", "sep_token", bert_parts, bert_frame};
const class_pipeline roberta_pipeline = {TOKEN_MODEL_BPE, "cls_token", "sep_token", roberta_parts, roberta_frame};
const class_pipeline xlm_roberta_pipeline = {TOKEN_MODEL_UNIGRAM, "bos_token", "eos_token", xlm_roberta_parts,
                                             xlm_roberta_frame};
