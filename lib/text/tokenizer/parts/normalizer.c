#include "text/tokenizer/parts/normalizer.h"

#include "text/tokenizer/parts/folding.h"

/* Some steps lengthen a text each time. */
enum { STEP_LIMIT = 64 };

static bool read_nfc(void *target, const json_t *part __attribute__((unused)), error *err __attribute__((unused))) {
    PUSH((normalizer *)target, (normalizer_step){.kind = NORMALIZE_NFC});
    return true;
}

static bool read_prepend(void *target, const json_t *part, error *err) {
    text_slice prefix = part_slice(json_object_get(part, "prepend"));
    if (!prefix.size)
        return fail(err, ERR_INPUT, "prepend must be a string that is not empty");
    normalizer_step step = {.kind = NORMALIZE_PREPEND};
    buffer_append(&step.prefix, prefix.text, prefix.size);
    PUSH((normalizer *)target, step);
    return true;
}

static bool read_replace(void *target, const json_t *part, error *err) {
    normalizer_step step = {.kind = NORMALIZE_REPLACE};
    if (!part_replacement(part, &step.from, &step.to, err))
        return false;
    PUSH((normalizer *)target, step);
    return true;
}

static bool add_map(normalizer *self, void (*map)(text_slice, buffer *)) {
    PUSH(self, (normalizer_step){.kind = NORMALIZE_MAP, .map = map});
    return true;
}

static bool read_nfd(void *target, const json_t *part __attribute__((unused)), error *err __attribute__((unused))) {
    return add_map(target, unicode_nfd);
}

static bool read_nfkd(void *target, const json_t *part __attribute__((unused)), error *err __attribute__((unused))) {
    return add_map(target, unicode_nfkd);
}

static bool read_nfkc(void *target, const json_t *part, error *err) {
    return read_nfkd(target, part, err) && read_nfc(target, part, err);
}

static bool read_lowercase(void *target, const json_t *part __attribute__((unused)),
                           error *err __attribute__((unused))) {
    return add_map(target, fold_lower_case);
}

static bool read_strip_accents(void *target, const json_t *part __attribute__((unused)),
                               error *err __attribute__((unused))) {
    return add_map(target, fold_marks);
}

static bool read_bert(void *target, const json_t *part, error *err) {
    bool cleans = true, spaces_chinese = true, lowers = true;
    if (!part_flag(part, "clean_text", &cleans, err) ||
        !part_flag(part, "handle_chinese_chars", &spaces_chinese, err) || !part_flag(part, "lowercase", &lowers, err))
        return false;
    bool strips = lowers;
    return part_flag(part, "strip_accents", &strips, err) && (!cleans || add_map(target, fold_clean_text)) &&
           (!spaces_chinese || add_map(target, fold_handle_chinese_chars)) &&
           (!strips || (add_map(target, unicode_nfd) && add_map(target, fold_accents))) &&
           (!lowers || add_map(target, fold_lower_case));
}

static bool read_strip(void *target, const json_t *part, error *err) {
    normalizer_step step = {.kind = NORMALIZE_STRIP, .strips_left = true, .strips_right = true};
    if (!part_flag(part, "strip_left", &step.strips_left, err) ||
        !part_flag(part, "strip_right", &step.strips_right, err))
        return false;
    PUSH((normalizer *)target, step);
    return true;
}

/* Each one could multiply the length of a text. */
static bool read_precompiled(void *target, const json_t *part, error *err) {
    normalizer *self = target;
    EACH (step, self)
        if (step->kind == NORMALIZE_CHARSMAP)
            return fail(err, ERR_INPUT, "a second one is not supported");
    PUSH(self, (normalizer_step){.kind = NORMALIZE_CHARSMAP});
    return charsmap_read(&self->items[self->count - 1].charsmap, part, err);
}

bool normalizer_read(normalizer *self, const json_t *root, error *err) {
    static const part_reader readers[] = {
        {"NFC", read_nfc},
        {"NFD", read_nfd},
        {"NFKC", read_nfkc},
        {"NFKD", read_nfkd},
        {"Prepend", read_prepend},
        {"Replace", read_replace},
        {"Lowercase", read_lowercase},
        {"StripAccents", read_strip_accents},
        {"Strip", read_strip},
        {"BertNormalizer", read_bert},
        {"Precompiled", read_precompiled},
        {0},
    };
    return part_read(root, "normalizer", "normalizers", readers, self, err) &&
           (self->count <= STEP_LIMIT ||
            fail(err, ERR_INPUT, "a normalizer of more than %d steps is not supported", STEP_LIMIT));
}

void normalizer_free(normalizer *self) {
    EACH (step, self) {
        free(step->prefix.items);
        charsmap_free(&step->charsmap);
    }
    free(self->items);
}

bool normalizer_drops(const normalizer *self) {
    EACH (step, self)
        if (step->kind == NORMALIZE_STRIP || step->kind == NORMALIZE_CHARSMAP || step->map == fold_clean_text ||
            step->map == fold_accents || step->map == fold_marks)
            return true;
    return false;
}

static void append_stripped(const normalizer_step *step, text_slice text, buffer *out) {
    const size_t start = step->strips_left ? unicode_run_end(text, 0, UNICODE_SPACE, UNICODE_SPACE) : 0;
    size_t end = text.size;
    while (step->strips_right && end > start && unicode_classes[unicode_before(text.text, end)] & UNICODE_SPACE)
        unicode_previous(text.text, &end);
    buffer_append(out, text.text + start, end - start);
}

static void apply_step(const normalizer_step *step, text_slice text, piece_origin origin, buffer *out) {
    switch (step->kind) {
    case NORMALIZE_NFC:
        unicode_nfc(text, out);
        break;
    case NORMALIZE_PREPEND:
        buffer_append(out, step->prefix.items, origin == PIECE_FOLLOWS_CUT ? 0 : step->prefix.count);
        buffer_append(out, text.text, text.size);
        break;
    case NORMALIZE_REPLACE:
        unicode_replace(text, step->from, step->to, out);
        break;
    case NORMALIZE_MAP:
        step->map(text, out);
        break;
    case NORMALIZE_STRIP:
        append_stripped(step, text, out);
        break;
    case NORMALIZE_CHARSMAP:
        charsmap_apply(&step->charsmap, text, out);
        break;
    }
}

text_slice normalizer_apply(const normalizer *self, text_slice text, piece_origin origin, buffer scratch[2]) {
    for (size_t i = 0; i < self->count && text.size; i++) {
        buffer *out = &scratch[i % 2];
        out->count = 0;
        apply_step(&self->items[i], text, origin, out);
        text = slice_of(out);
    }
    return text;
}

static bool map_one(const normalizer_step *step, int32_t *code) {
    if (step->map == fold_lower_case && *code >= 'A' && *code <= 'Z')
        *code += 'a' - 'A';
    return *code >= ' ' && *code <= '~';
}

static void replace_one(const normalizer_step *step, int32_t *code) {
    if (*code == step->from)
        *code = step->to;
}

bool normalizer_passes(const normalizer *self, seam *place) {
    for (size_t i = 0; i < self->count; i++) {
        const normalizer_step *step = &self->items[i];
        /* Normalization leaves a settled character unchanged if the next character is settled too. */
        int classes = unicode_classes[place->before] | unicode_classes[place->after] | unicode_classes[place->next];
        if (step->kind == NORMALIZE_NFC && (classes & UNICODE_UNSETTLED))
            return false;
        if (step->kind == NORMALIZE_MAP &&
            !(map_one(step, &place->before) && map_one(step, &place->after) && map_one(step, &place->next)))
            return false;
        /* What a charsmap makes of a character depends on where its grapheme starts, which may be far away. */
        if (step->kind == NORMALIZE_CHARSMAP || (step->kind == NORMALIZE_STRIP && (classes & UNICODE_SPACE)))
            return false;
        if (step->kind == NORMALIZE_REPLACE) {
            replace_one(step, &place->before);
            replace_one(step, &place->after);
            replace_one(step, &place->next);
        }
    }
    return true;
}
