#include "text/tokenizer/settings/tokenizer_class.h"

#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/settings/encoder_classes.h"

/* Whether it splits by `pattern` and spells bytes, and does nothing else but perhaps put a space before the step at
 * `mark_place`. */
static bool splits_bytes_by(const tokenizer *self, const known_pattern *pattern, size_t mark_place) {
    const pretokenizer *rules = &self->pretokenizer;
    const pretokenizer_step *mark = &rules->steps[mark_place];
    const bool marks = mark->kind == STEP_MARK && mark->mark == ' ' && mark->scheme == PREPEND_ALWAYS;
    const splitter *split = &rules->steps[marks && mark_place == 0].split;
    return rules->count == 2U + marks && rules->steps[rules->count - 1].kind == STEP_SPELL &&
           split->pattern == pattern && split->behavior == SPLIT_ISOLATED && !split->invert &&
           !self->model.bpe.ignore_merges && self->model.bpe.unknown_id < 0 && !self->model.bpe.spells_all_bytes;
}

static bool builds_gpt2(const tokenizer *self) {
    return !self->normalizer.count && splits_bytes_by(self, &pattern_gpt2, 0);
}

static bool has_only_nfc(const tokenizer *self) {
    return self->normalizer.count == 1 && self->normalizer.items[0].kind == NORMALIZE_NFC;
}

static bool builds_qwen(const tokenizer *self) {
    return has_only_nfc(self) && splits_bytes_by(self, &pattern_qwen, 1);
}

static bool builds_qwen3_5(const tokenizer *self) {
    return has_only_nfc(self) && splits_bytes_by(self, &pattern_qwen3_5, 1);
}

/* Its split at spaces comes after they are replaced, so it is the same without one. */
static bool builds_gemma(const tokenizer *self) {
    const normalizer_step *replace = self->normalizer.items;
    const pretokenizer_step *step = self->pretokenizer.steps;
    const bool is_unsplit =
        self->pretokenizer.count == 0 || (self->pretokenizer.count == 1 && step->kind == STEP_SPLIT &&
                                          step->split.character == ' ' && !step->split.invert);
    return self->normalizer.count == 1 && replace->kind == NORMALIZE_REPLACE && replace->from == ' ' &&
           replace->to == U'▁' && is_unsplit && self->model.bpe.spells_all_bytes && !self->model.bpe.ignore_merges;
}

#define END "<|endoftext|>"
static const tokenizer_class gpt2 = {"GPT2Tokenizer",
                                     PREFIX_BYTE,
                                     {{"bos_token", END}, {"eos_token", END}, {"unk_token", END}},
                                     builds_gpt2,
                                     NULL},
                             qwen = {"Qwen2Tokenizer",
                                     PREFIX_BYTE,
                                     {{"eos_token", END}, {"unk_token", END}, {"pad_token", END}},
                                     builds_qwen,
                                     NULL},
                             qwen3_5 = {"Qwen3_5Tokenizer",
                                        PREFIX_BYTE,
                                        {{"eos_token", END}, {"unk_token", END}, {"pad_token", END}},
                                        builds_qwen3_5,
                                        NULL},
                             neox = {"GPTNeoXTokenizer",
                                     PREFIX_BYTE,
                                     {{"bos_token", END},
                                      {"eos_token", END},
                                      {"unk_token", END},
                                      {"pad_token", "<|padding|>"}},
                                     NULL,
                                     NULL},
                             llama = {"LlamaTokenizer",
                                      PREFIX_MARK,
                                      {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}},
                                      NULL,
                                      NULL},
                             gemma = {"GemmaTokenizer",
                                      PREFIX_NONE,
                                      {{"bos_token", "<bos>"},
                                       {"eos_token", "<eos>"},
                                       {"unk_token", "<unk>"},
                                       {"pad_token", "<pad>"},
                                       {"mask_token", "<mask>"}},
                                      builds_gemma,
                                      NULL};

#define BERT_TOKENS                                                                                 \
    {"unk_token", "[UNK]"}, {"sep_token", "[SEP]"}, {"pad_token", "[PAD]"}, {"cls_token", "[CLS]"}, \
        {"mask_token", "[MASK]"},
#define ROBERTA_TOKENS                                                                          \
    {"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}, {"sep_token", "</s>"}, \
        {"pad_token", "<pad>"}, {"cls_token", "<s>"}, {"mask_token", "<mask>"},
static const tokenizer_class bert = {"BertTokenizer", PREFIX_NONE, {BERT_TOKENS}, NULL, &bert_pipeline},
                             distilbert = {"DistilBertTokenizer", PREFIX_NONE, {BERT_TOKENS}, NULL, &bert_pipeline},
                             roberta = {"RobertaTokenizer", PREFIX_NONE, {ROBERTA_TOKENS}, NULL, &roberta_pipeline},
                             xlm_roberta = {
                                 "XLMRobertaTokenizer", PREFIX_NONE, {ROBERTA_TOKENS}, NULL, &xlm_roberta_pipeline};

/* The class of a model's type serves where the files name none. For some types transformers distrusts the files. */
static const struct {
    const char *model_type;
    const tokenizer_class *class;
    bool is_imposed;
} of_types[] = {
    {"bert", &bert, false},
    {"distilbert", &distilbert, false},
    {"gemma2", &gemma, false},
    {"gemma3", &gemma, false},
    {"gemma3_text", &gemma, false},
    {"gpt2", &gpt2, false},
    {"granite", NULL, true},
    {"granitemoe", NULL, true},
    {"granitemoehybrid", NULL, true},
    {"ministral", NULL, true},
    {"ministral3", NULL, true},
    {"mistral", NULL, true},
    {"mistral3", NULL, true},
    {"mixtral", NULL, true},
    {"modernbert", NULL, true},
    {"olmo2", NULL, true},
    {"olmo3", NULL, true},
    {"phi3", NULL, true},
    {"qwen2", &qwen, true},
    {"qwen3", &qwen, false},
    {"qwen3_moe", &qwen, false},
    {"qwen3_5", &qwen3_5, true},
    {"qwen3_5_text", &qwen3_5, false},
    {"qwen3_5_moe", &qwen3_5, true},
    {"qwen3_5_moe_text", &qwen3_5, true},
    {"roberta", &roberta, false},
    {"xlm-roberta", &xlm_roberta, false},
};

static bool is_called(const char *named, const char *name) {
    return text_equal(named, name) || text_equal(named, path_format("%sFast", name).text);
}

static const tokenizer_class *class_called(const char *named) {
    static const char *const aliases_of_bert[] = {"ElectraTokenizer", "LayoutLMTokenizer", "LxmertTokenizer",
                                                  "MobileBertTokenizer", "SqueezeBertTokenizer"};
    static const tokenizer_class *const classes[] = {&gpt2,  &qwen, &qwen3_5,    &neox,    &llama,
                                                     &gemma, &bert, &distilbert, &roberta, &xlm_roberta};
    for (size_t i = 0; i < COUNT(classes); i++)
        if (is_called(named, classes[i]->name))
            return classes[i];
    for (size_t i = 0; i < COUNT(aliases_of_bert); i++)
        if (is_called(named, aliases_of_bert[i]))
            return &bert;
    return NULL;
}

const tokenizer_class *tokenizer_class_for(const char *named, const char *model_type) {
    for (size_t i = 0; i < COUNT(of_types); i++)
        if (text_equal(model_type, of_types[i].model_type) && (!named || of_types[i].is_imposed))
            return of_types[i].class;
    return named ? class_called(named) : NULL;
}

bool tokenizer_class_gives_types(const tokenizer_class *class, const char *named) {
    return class ? class == &bert : !tokenizer_class_is_generic(named) && !class_called(named);
}

bool tokenizer_class_fits(const tokenizer_class *class, const tokenizer *self) {
    if (class && class->pipeline)
        return class == self->rebuilder;
    return class && class->builds && self->model.kind == TOKEN_MODEL_BPE && class->builds(self);
}

bool tokenizer_class_is_generic(const char *named) {
    return text_equal(named, GENERIC_TOKENIZER_CLASS) || text_equal(named, "TokenizersBackend");
}
