#include "text/tokenizer/parts/normalizer.h"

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

bool normalizer_read(normalizer *self, const json_t *root, error *err) {
    static const part_reader readers[] = {{"NFC", read_nfc}, {"Prepend", read_prepend}, {"Replace", read_replace}, {0}};
    return part_read(root, "normalizer", "normalizers", readers, self, err);
}

void normalizer_free(normalizer *self) {
    EACH (step, self)
        free(step->prefix.items);
    free(self->items);
}

text_slice normalizer_apply(const normalizer *self, text_slice text, piece_origin origin, buffer scratch[2]) {
    for (size_t i = 0; i < self->count; i++) {
        const normalizer_step *step = &self->items[i];
        buffer *out = &scratch[i % 2];
        out->count = 0;
        if (step->kind == NORMALIZE_NFC) {
            unicode_nfc(text, out);
        } else if (step->kind == NORMALIZE_REPLACE) {
            unicode_replace(text, step->from, step->to, out);
        } else {
            buffer_append(out, step->prefix.items, origin == PIECE_FOLLOWS_CUT ? 0 : step->prefix.count);
            buffer_append(out, text.text, text.size);
        }
        text = slice_of(out);
    }
    return text;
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
        if (step->kind == NORMALIZE_REPLACE) {
            replace_one(step, &place->before);
            replace_one(step, &place->after);
            replace_one(step, &place->next);
        }
    }
    return true;
}
