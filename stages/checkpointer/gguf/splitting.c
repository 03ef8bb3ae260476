#include "splitting.h"

enum { SPACE_MARK = 0x2581 };

static bool refuse(const tokenizer *words, const char *cause, error *err) {
    return fail(err, ERR_INPUT, "the tokenizer %s cannot go into a GGUF file, since llama.cpp would give other ids: %s",
                words->path ? words->path : "bytes", cause);
}

static bool is_ordinary(const tokenizer *words, int32_t id) {
    return vocabulary_text(&words->model.vocabulary, id).size && !added_content(&words->added, id).text;
}

/* ---- Byte-level BPE ---- */

static const struct {
    const char *pattern, *pre;
    bool after_digits; /* each of which is a word */
    bool ignores_merges;
} byte_level_names[] = {
    {"gpt2", "gpt-2", false, false},   {"gpt2", "smollm", true, false},   {"llama3", "llama-bpe", false, true},
    {"llama3", "dbrx", false, false},  {"qwen", "qwen2", false, false},   {"qwen3_5", "qwen35", false, false},
    {"o200k", "gpt-4o", false, false}, {"tekken", "tekken", false, true}, {"bloom", "bloom", false, false},
};

/* Where the matches leave no gaps, keeping only them is the same as isolating them. */
static bool isolates_matches(const splitter *split) {
    return split->behavior == SPLIT_ISOLATED ||
           (split->behavior == SPLIT_REMOVED && split->invert && split->pattern && split->pattern->covers);
}

static bool is_each_digit(const pretokenizer_step *step) {
    return step->kind == STEP_SPLIT && step->split.classes == UNICODE_DIGIT && isolates_matches(&step->split);
}

/* The name of the one pattern that the steps apply before they spell the bytes; or NULL. */
static const char *only_pattern(const tokenizer *words, bool after_digits) {
    const pretokenizer_step *step = &words->pretokenizer.steps[after_digits];
    const size_t count = words->pretokenizer.count - after_digits;
    if (count == 1 && !words->model.bpe.merged.count && !words->model.bpe.ignore_merges)
        return "gpt2"; /* nothing is joined, so any will do */
    return count == 2 && step->kind == STEP_SPLIT && step->split.pattern && isolates_matches(&step->split)
               ? step->split.pattern->name
               : NULL;
}

/* The tokens that their own text does not merge into. Only for these does `ignore_merges` matter. */
static int64_t count_unmerged(const tokenizer *words) {
    bpe_model merging = words->model.bpe;
    merging.ignore_merges = false;
    bpe_scratch scratch = {0};
    token_list ids = {0};
    int64_t count = 0;
    for (int32_t id = 0; id < words->size; id++) {
        ids.count = 0;
        if (is_ordinary(words, id))
            bpe_encode(&merging, vocabulary_text(&words->model.vocabulary, id), &scratch, &ids);
        count += ids.count > 1;
    }
    bpe_scratch_free(&scratch);
    free(ids.items);
    return count;
}

static bool find_byte_level(const tokenizer *words, gguf_splitting *out, text_list *notes, error *err) {
    EACH (step, &words->normalizer)
        if (step->kind != NORMALIZE_NFC)
            return refuse(words, "llama.cpp has no such normalizer", err);
    const bool after_digits = is_each_digit(&words->pretokenizer.steps[0]), ignores = words->model.bpe.ignore_merges;
    const char *pattern = only_pattern(words, after_digits);
    bool agrees = false;
    for (size_t i = 0; i < COUNT(byte_level_names) && !agrees; i++)
        if (text_equal(byte_level_names[i].pattern, pattern) && byte_level_names[i].after_digits == after_digits) {
            *out = (gguf_splitting){"gpt2", byte_level_names[i].pre, PREPEND_NEVER};
            agrees = byte_level_names[i].ignores_merges == ignores;
        }
    if (!out->pre)
        return refuse(words, "no splitting of llama.cpp's is known to equal its pre_tokenizer", err);
    if (text_equal(pattern, "o200k") || text_equal(pattern, "tekken"))
        PUSH(notes,
             text_format("llama.cpp's splitting %s is this tokenizer's, but may cut words with combining marks or "
                         "with capitals beyond ASCII in other places",
                         out->pre));
    const int64_t unmerged = agrees ? 0 : count_unmerged(words);
    if (unmerged && !text_equal(pattern, "o200k")) /* that one is published so, and its name was made for it */
        return refuse(words, "llama.cpp has this splitting only with the other value of ignore_merges", err);
    if (unmerged)
        PUSH(notes, text_format("llama.cpp does not heed this tokenizer's ignore_merges, and splits %s of its tokens",
                                figure_count(unmerged).text));
    return true;
}

/* ---- BPE with a mark for spaces ---- */

/* Whether the steps only turn spaces into marks, and perhaps put one in front. */
static bool only_marks_spaces(const tokenizer *words, prepend_scheme *prefix) {
    bool marks = false;
    EACH (step, &words->normalizer) {
        if (step->kind == NORMALIZE_REPLACE && step->from == ' ' && step->to == SPACE_MARK)
            marks = true;
        else if (step->kind == NORMALIZE_PREPEND && unicode_only(slice_of(&step->prefix)) == SPACE_MARK && !*prefix)
            *prefix = PREPEND_ALWAYS;
        else
            return false;
    }
    for (size_t i = 0; i < words->pretokenizer.count; i++) {
        const pretokenizer_step *step = &words->pretokenizer.steps[i];
        const splitter *split = &step->split;
        const bool splits_at_spaces = step->kind == STEP_SPLIT && !split->pattern && !split->regex && !split->classes &&
                                      split->character == ' ' && !split->invert;
        if (step->kind == STEP_MARK && step->mark == SPACE_MARK)
            marks = true, *prefix = MAX(*prefix, step->scheme);
        else if (!(marks && splits_at_spaces)) /* there are none left */
            return false;
    }
    return marks;
}

/* SentencePiece joins any two neighbours that make a token, so the merges must list every such pair. */
static bool merges_every_pair(const tokenizer *words) {
    const vocabulary *tokens = &words->model.vocabulary;
    for (int32_t id = 0; id < words->size; id++) {
        const text_slice text = vocabulary_text(tokens, id);
        for (size_t at = 1; is_ordinary(words, id) && at < text.size; at++) {
            const int32_t left = vocabulary_id(tokens, slice_cut(text, 0, at));
            const int32_t right = left < 0 ? -1 : vocabulary_id(tokens, slice_cut(text, at, text.size));
            if (right >= 0 && is_ordinary(words, left) && is_ordinary(words, right) &&
                pair_table_get(&words->model.bpe.ranks, left, right) < 0)
                return false;
        }
    }
    return true;
}

/* gemma4 cuts the text around each run of line ends. */
static bool keeps_line_ends_apart(const tokenizer *words) {
    const pair_table *joints = &words->model.bpe.joints;
    for (size_t i = 0; i < joints->capacity; i++)
        if (joints->slots[i].value >= 0 && (joints->slots[i].left == '\n') != (joints->slots[i].right == '\n'))
            return false;
    return true;
}

static bool find_marked(const tokenizer *words, bool prefers_gemma4, gguf_splitting *out, error *err) {
    if (!only_marks_spaces(words, &out->prefix))
        return refuse(words, "no splitting of llama.cpp's is known to equal its normalizer and pre_tokenizer", err);
    if (!words->model.bpe.spells_all_bytes)
        return refuse(words, "it has no byte_fallback with a token for each byte", err);
    if (words->model.bpe.ignore_merges && count_unmerged(words))
        return refuse(words, "llama.cpp has this splitting only without ignore_merges", err);
    const bool fits_gemma4 = !out->prefix && keeps_line_ends_apart(words);
    const bool is_llama = !(fits_gemma4 && prefers_gemma4) && merges_every_pair(words);
    out->model = is_llama ? "llama" : "gemma4";
    out->pre = is_llama ? "default" : "gemma4";
    return is_llama || fits_gemma4 || refuse(words, "its merges are not those of a SentencePiece model", err);
}

bool gguf_splitting_find(const tokenizer *words, bool prefers_gemma4, gguf_splitting *out, text_list *notes,
                         error *err) {
    *out = (gguf_splitting){0};
    if (words->model.kind != TOKEN_MODEL_BPE)
        return refuse(words, "its model is not BPE", err);
    EACH (token, &words->added.tokens)
        if (token->single_word)
            return refuse(words, "an added token has single_word", err);
    return words->pretokenizer.byte_level ? find_byte_level(words, out, notes, err)
                                          : find_marked(words, prefers_gemma4, out, err);
}
