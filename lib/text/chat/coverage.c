/* The encoder keeps no offsets, and normalizers move them. So a place in the text is measured as the model sees it: by
 * the summed widths of the tokens of the text before it. However the whole text merges there, that sum stays. */
#include "text/chat/coverage.h"

#include "text/tokenizer/pipeline.h"

static size_t token_width(const tokenizer *tokens, int32_t id) {
    text_slice name = added_pattern(&tokens->added, id);
    if (name.text)
        return name.size;
    name = vocabulary_text(&tokens->model.vocabulary, id);
    if (!tokens->pretokenizer.byte_level) {
        bool is_byte = name.size == strlen("<0x00>") && memcmp(name.text, "<0x", 3) == 0 && name.text[5] == '>';
        return is_byte ? 1 : name.size;
    }
    size_t width = 0;
    for (size_t at = 0; at < name.size; at++)
        width += !unicode_is_trail(name.text[at]);
    return width;
}

typedef struct {
    const tokenizer *tokens;
    token_encoder *encoder;
    text_slice text;
    bool continues;
    token_list *ids;
    size_t done, width; /* the bytes that `ids` stand for so far, and their width */
    bool gave_up;
} walk;

/* Appends the ids of the bytes from `done` to `end`, and gives their width. */
static size_t encode_to(walk *self, size_t end) {
    size_t first = self->ids->count, width = 0;
    self->gave_up = self->gave_up || !token_encode(self->encoder, self->text.text + self->done, end - self->done,
                                                   self->continues || self->done, self->ids);
    for (size_t i = first; i < self->ids->count; i++)
        width += token_width(self->tokens, self->ids->items[i]);
    return width;
}

/* The ids up to the last safe cut are final; only the few bytes after it are encoded twice. */
static size_t width_before(walk *self, size_t offset) {
    size_t cut = self->done + tokenizer_cut(self->tokens, self->text.text + self->done, offset - self->done);
    self->width += encode_to(self, cut);
    self->done = cut;
    size_t kept = self->ids->count, rest = encode_to(self, offset);
    self->ids->count = kept;
    return self->width + rest;
}

bool coverage_encode(const tokenizer *tokens, token_encoder *encoder, text_slice text, bool continues,
                     const byte_range *ranges, size_t range_count, token_list *ids, target_list *covered) {
    walk self = {.tokens = tokens, .encoder = encoder, .text = text, .continues = continues, .ids = ids};
    size_t first = ids->count, count = 0;
    byte_range *measured = NEW_ARRAY(byte_range, range_count);
    for (size_t i = 0; i < range_count; i++) {
        measured[count].start = width_before(&self, ranges[i].start);
        measured[count].end = width_before(&self, ranges[i].end);
        count += measured[count].start < measured[count].end;
    }
    encode_to(&self, text.size);
    if (self.gave_up)
        ids->count = first;
    for (size_t i = first, width = 0, next = 0; i < ids->count; i++) {
        while (next < count && measured[next].end <= width)
            next++;
        width += token_width(tokens, ids->items[i]);
        PUSH(covered, next < count && measured[next].start < width);
    }
    free(measured);
    return !self.gave_up;
}
