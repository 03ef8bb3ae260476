#include "text/tokenizer/tokenizer_class.h"

#include "text/tokenizer/pipeline.h"

/* Whether it splits by `pattern` and spells bytes, and does nothing else but perhaps put a space before the step at
 * `mark_place`. */
static bool splits_bytes_by(const tokenizer *self, const known_pattern *pattern, size_t mark_place) {
    const pretokenizer *rules = &self->pretokenizer;
    const pretokenizer_step *mark = &rules->steps[mark_place];
    const bool marks = mark->kind == STEP_MARK && mark->mark == ' ' && mark->scheme == PREPEND_ALWAYS;
    const splitter *split = &rules->steps[marks && mark_place == 0].split;
    return rules->count == 2U + marks && rules->steps[rules->count - 1].kind == STEP_SPELL &&
           split->pattern == pattern && split->behavior == SPLIT_ISOLATED && !split->invert &&
           !self->model.ignore_merges && self->model.unknown_id < 0 && !self->model.spells_all_bytes;
}

static bool builds_gpt2(const tokenizer *self) {
    return !self->normalizer.count && splits_bytes_by(self, &pattern_gpt2, 0);
}

static bool builds_qwen(const tokenizer *self) {
    return self->normalizer.count == 1 && self->normalizer.items[0].kind == NORMALIZE_NFC &&
           splits_bytes_by(self, &pattern_qwen, 1);
}

#define END "<|endoftext|>"
static const tokenizer_class
    gpt2 = {"GPT2Tokenizer", true, {{"bos_token", END}, {"eos_token", END}, {"unk_token", END}}, builds_gpt2},
    qwen = {"Qwen2Tokenizer", true, {{"eos_token", END}, {"unk_token", END}, {"pad_token", END}}, builds_qwen},
    neox = {"GPTNeoXTokenizer",
            true,
            {{"bos_token", END}, {"eos_token", END}, {"unk_token", END}, {"pad_token", "<|padding|>"}},
            NULL},
    llama = {"LlamaTokenizer", false, {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}}, NULL};

const tokenizer_class *tokenizer_class_for(const char *named, const char *model_type) {
    static const tokenizer_class *const classes[] = {&gpt2, &qwen, &neox, &llama};
    /* For these two types, transformers distrusts the class that the files name. */
    if (text_equal(model_type, "qwen2"))
        return &qwen;
    if (text_equal(model_type, "mistral"))
        return NULL;
    if (!named)
        return text_equal(model_type, "gpt2") ? &gpt2 : text_equal(model_type, "qwen3") ? &qwen : NULL;
    for (size_t i = 0; i < COUNT(classes); i++)
        if (text_equal(named, classes[i]->name) || text_equal(named, path_format("%sFast", classes[i]->name).text))
            return classes[i];
    return NULL;
}

bool tokenizer_class_is_generic(const char *named) {
    return text_equal(named, GENERIC_TOKENIZER_CLASS) || text_equal(named, "TokenizersBackend");
}
