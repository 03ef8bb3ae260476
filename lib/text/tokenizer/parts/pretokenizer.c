#include "text/tokenizer/parts/pretokenizer.h"

#include <utf8proc.h>

static bool add_step(pretokenizer *self, pretokenizer_step step, error *err) {
    if (self->count == PRETOKENIZER_STEP_LIMIT) {
        splitter_free(&step.split);
        return fail(err, ERR_INPUT, "a sequence of more than %d steps is not supported", PRETOKENIZER_STEP_LIMIT);
    }
    self->steps[self->count++] = step;
    return true;
}

static bool add_split(pretokenizer *self, splitter split, error *err) {
    return add_step(self, (pretokenizer_step){.kind = STEP_SPLIT, .split = split}, err);
}

static bool add_mark(pretokenizer *self, int32_t mark, prepend_scheme scheme, error *err) {
    return add_step(self, (pretokenizer_step){.kind = STEP_MARK, .mark = mark, .scheme = scheme}, err);
}

static bool read_behavior(const json_t *part, splitter *split, error *err) {
    static const char *const names[] = {"Isolated",           "Removed",        "Contiguous",
                                        "MergedWithPrevious", "MergedWithNext", NULL};
    int chosen = SPLIT_ISOLATED;
    bool ok = part_choice(part, "behavior", names, &chosen, err);
    split->behavior = (split_behavior)chosen;
    return ok;
}

static bool read_byte_level(void *target, const json_t *part, error *err) {
    pretokenizer *self = target;
    bool prefixed = true, splits = true;
    if (self->byte_level)
        return fail(err, ERR_INPUT, "a second one is not supported");
    self->byte_level = true;
    return part_flag(part, "add_prefix_space", &prefixed, err) && part_flag(part, "use_regex", &splits, err) &&
           (!prefixed || add_mark(self, ' ', PREPEND_ALWAYS, err)) &&
           (!splits || add_split(self, (splitter){.pattern = &pattern_gpt2}, err)) &&
           add_step(self, (pretokenizer_step){.kind = STEP_SPELL}, err);
}

static bool read_metaspace(void *target, const json_t *part, error *err) {
    pretokenizer *self = target;
    int32_t mark;
    prepend_scheme scheme;
    bool splits = true;
    if (!part_metaspace(part, &mark, &scheme, err) || !part_flag(part, "split", &splits, err))
        return false;
    if (scheme == PREPEND_FIRST && self->count > 0)
        return fail(err, ERR_INPUT, "the prepend_scheme first is not supported after another pre_tokenizer");
    return add_mark(self, mark, scheme, err) &&
           (!splits || add_split(self, (splitter){.character = mark, .behavior = SPLIT_WITH_NEXT}, err));
}

static bool read_split(void *target, const json_t *part, error *err) {
    const json_t *pattern = json_object_get(part, "pattern"), *literal = json_object_get(pattern, "String");
    text_slice sought = part_slice(literal ? literal : json_object_get(pattern, "Regex"));
    if (!sought.text)
        return fail(err, ERR_INPUT, "the pattern must be a String or a Regex");
    splitter split = {0};
    return read_behavior(part, &split, err) && part_flag(part, "invert", &split.invert, err) &&
           splitter_seek(&split, sought, literal, err) && add_split(target, split, err);
}

static bool read_digits(void *target, const json_t *part, error *err) {
    bool individual = false;
    return part_flag(part, "individual_digits", &individual, err) &&
           add_split(target,
                     (splitter){.classes = UNICODE_DIGIT, .behavior = individual ? SPLIT_ISOLATED : SPLIT_CONTIGUOUS},
                     err);
}

static bool read_punctuation(void *target, const json_t *part, error *err) {
    splitter split = {.classes = UNICODE_PUNCTUATION};
    return read_behavior(part, &split, err) && add_split(target, split, err);
}

static bool read_whitespace_split(void *target, const json_t *part __attribute__((unused)), error *err) {
    return add_split(target, (splitter){.classes = UNICODE_SPACE, .behavior = SPLIT_REMOVED}, err);
}

static bool read_whitespace(void *target, const json_t *part, error *err) {
    return read_whitespace_split(target, part, err) &&
           add_split(target, (splitter){.classes = UNICODE_WORD, .behavior = SPLIT_CONTIGUOUS}, err);
}

static bool read_bert(void *target, const json_t *part, error *err) {
    return read_whitespace_split(target, part, err) &&
           add_split(target, (splitter){.classes = UNICODE_PUNCTUATION}, err);
}

bool pretokenizer_read(pretokenizer *self, const json_t *root, error *err) {
    static const part_reader readers[] = {
        {"ByteLevel", read_byte_level},
        {"Metaspace", read_metaspace},
        {"Split", read_split},
        {"Digits", read_digits},
        {"Punctuation", read_punctuation},
        {"BertPreTokenizer", read_bert},
        {"Whitespace", read_whitespace},
        {"WhitespaceSplit", read_whitespace_split},
        {0},
    };
    return part_read(root, "pre_tokenizer", "pretokenizers", readers, self, err);
}

void pretokenizer_free(pretokenizer *self) {
    for (size_t i = 0; i < self->count; i++)
        splitter_free(&self->steps[i].split);
}

static int32_t marked(const pretokenizer_step *step, int32_t code) {
    return code == ' ' ? step->mark : code;
}

void pretokenizer_mark(const pretokenizer_step *step, text_slice piece, piece_origin origin, buffer *out) {
    bool due = (step->scheme == PREPEND_ALWAYS && origin != PIECE_FOLLOWS_CUT) ||
               (step->scheme == PREPEND_FIRST && origin == PIECE_OPENS_TEXT);
    if (due && marked(step, unicode_at(piece.text, 0)) != step->mark)
        unicode_append(out, step->mark);
    unicode_replace(piece, ' ', step->mark, out);
}

static seam_verdict judge_mark(const pretokenizer_step *step, bool is_first, seam *place) {
    place->before = marked(step, place->before);
    place->after = marked(step, place->after);
    /* A later step cannot tell the piece after a cut from one that truly begins there, and would give it a mark. */
    return is_first || step->scheme == PREPEND_NEVER || place->after == step->mark ? SEAM_JOINED : SEAM_UNSAFE;
}

static seam_verdict judge_spell(seam *place) {
    utf8proc_uint8_t bytes[4];
    utf8proc_ssize_t size = utf8proc_encode_char(place->before, bytes);
    place->before = alphabet_character(bytes[size - 1]);
    utf8proc_encode_char(place->after, bytes);
    place->after = alphabet_character(bytes[0]);
    return SEAM_JOINED;
}

seam_verdict pretokenizer_judge(const pretokenizer *self, seam *place) {
    seam_verdict verdict = SEAM_JOINED;
    for (size_t i = 0; i < self->count && verdict == SEAM_JOINED; i++) {
        const pretokenizer_step *step = &self->steps[i];
        if (step->kind == STEP_SPLIT)
            verdict = splitter_judge(&step->split, place);
        else
            verdict = step->kind == STEP_MARK ? judge_mark(step, i == 0, place) : judge_spell(place);
    }
    return verdict;
}
