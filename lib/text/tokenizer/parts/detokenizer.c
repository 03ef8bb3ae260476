#include "text/tokenizer/parts/detokenizer.h"

#include <ctype.h>
#include <string.h>

static bool enter_stage(detokenizer *self, decode_stage stage, error *err) {
    if (stage <= self->last_stage)
        return fail(err, ERR_INPUT, "it is not supported at this place in a Sequence");
    self->last_stage = stage;
    return true;
}

static bool read_replace(void *target, const json_t *part, error *err) {
    detokenizer *self = target;
    return enter_stage(self, DECODE_REPLACE, err) && part_replacement(part, &self->from, &self->to, err);
}

static bool read_metaspace(void *target, const json_t *part, error *err) {
    detokenizer *self = target;
    prepend_scheme scheme;
    if (!enter_stage(self, DECODE_REPLACE, err) || !part_metaspace(part, &self->from, &scheme, err))
        return false;
    self->to = ' ';
    self->drops_first = scheme != PREPEND_NEVER;
    return true;
}

static bool read_byte_level(void *target, const json_t *part __attribute__((unused)), error *err) {
    detokenizer *self = target;
    self->byte_level = self->fused = true;
    return enter_stage(self, DECODE_BYTES, err);
}

static bool read_byte_fallback(void *target, const json_t *part __attribute__((unused)), error *err) {
    detokenizer *self = target;
    self->byte_fallback = true;
    return enter_stage(self, DECODE_BYTES, err);
}

static bool read_fuse(void *target, const json_t *part __attribute__((unused)), error *err) {
    detokenizer *self = target;
    self->fused = true;
    return enter_stage(self, DECODE_FUSE, err);
}

static bool read_strip(void *target, const json_t *part, error *err) {
    detokenizer *self = target;
    int32_t stripped;
    int64_t limit = json_get_integer(part, "start", -1);
    if (!enter_stage(self, DECODE_STRIP, err) || !part_character(part, "content", &stripped, err))
        return false;
    if (!self->fused || stripped >= 0x80 || limit < 0 || json_get_integer(part, "stop", -1) != 0)
        return fail(err, ERR_INPUT, "it is supported only after Fuse, for an ASCII character at the start");
    self->stripped = (char)stripped;
    self->strip_limit = (size_t)limit;
    return true;
}

static bool read_wordpiece(void *target, const json_t *part, error *err) {
    detokenizer *self = target;
    const text_slice prefix = part_slice(json_object_get(part, "prefix"));
    if (!prefix.text || prefix.size >= sizeof self->piece_prefix || strlen(prefix.text) < prefix.size)
        return fail(err, ERR_INPUT, "prefix must be a string of less than %zu bytes", sizeof self->piece_prefix);
    memcpy(self->piece_prefix, prefix.text, prefix.size);
    self->joins_pieces = self->cleans_up = true;
    /* It takes the first place and the last, so that no other can stand beside it. */
    return enter_stage(self, DECODE_REPLACE, err) && enter_stage(self, DECODE_STRIP, err) &&
           part_flag(part, "cleanup", &self->cleans_up, err);
}

bool detokenizer_read(detokenizer *self, const json_t *root, error *err) {
    static const part_reader readers[] = {
        {"Replace", read_replace},
        {"Metaspace", read_metaspace},
        {"ByteLevel", read_byte_level},
        {"ByteFallback", read_byte_fallback},
        {"Fuse", read_fuse},
        {"Strip", read_strip},
        {"WordPiece", read_wordpiece},
        {0},
    };
    self->absent = part_is_null(json_object_get(root, "decoder"));
    return part_read(root, "decoder", "decoders", readers, self, err);
}

/* These two rewrite in place the name at `start`, the last thing in `out`. A name that has a character outside the
 * alphabet, as that of an added token may, stands for itself. */
static void undo_alphabet(buffer *out, size_t start) {
    for (size_t at = start; at < out->count;)
        if (alphabet_byte(unicode_next(out->items, &at)) < 0)
            return;
    size_t end = start;
    for (size_t at = start; at < out->count;)
        out->items[end++] = (char)alphabet_byte(unicode_next(out->items, &at));
    out->count = end;
}

static void undo_byte_token(buffer *out, size_t start) {
    const char *name = out->items + start;
    if (out->count - start != strlen("<0x00>") || memcmp(name, "<0x", 3) != 0 || !isxdigit((unsigned char)name[3]) ||
        !isxdigit((unsigned char)name[4]) || name[5] != '>')
        return;
    out->items[start] = (char)strtol(name + 3, NULL, 16);
    out->count = start + 1;
}

/* In place, from `start` on. `to` is not longer than `from`. */
static void shorten_each(buffer *out, size_t start, const char *from, const char *to) {
    const size_t from_size = strlen(from);
    size_t end = start;
    for (size_t at = start; at < out->count;) {
        if (out->count - at < from_size || memcmp(out->items + at, from, from_size) != 0) {
            out->items[end++] = out->items[at++];
            continue;
        }
        for (const char *byte = to; *byte; byte++)
            out->items[end++] = *byte;
        at += from_size;
    }
    out->items[out->count = end] = '\0';
}

/* The reference cleans up each token by itself, with the space before it. */
static void append_piece(const detokenizer *self, text_slice name, bool is_first, buffer *out) {
    static const char *const cleanups[][2] = {
        {" .", "."},   {" ?", "?"},           {" !", "!"},   {" ,", ","},     {" ' ", "'"},    {" n't", "n't"},
        {" 'm", "'m"}, {" do not", " don't"}, {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"},
    };
    const size_t start = out->count, prefix_size = strlen(self->piece_prefix);
    if (!is_first && name.size >= prefix_size && memcmp(name.text, self->piece_prefix, prefix_size) == 0)
        name = slice_cut(name, prefix_size, name.size);
    else
        buffer_append(out, " ", !is_first);
    buffer_append(out, name.text, name.size);
    for (size_t i = 0; self->cleans_up && i < COUNT(cleanups); i++)
        shorten_each(out, start, cleanups[i][0], cleanups[i][1]);
}

void detokenizer_append(const detokenizer *self, text_slice name, bool is_first, buffer *out) {
    if (self->joins_pieces) {
        append_piece(self, name, is_first, out);
        return;
    }
    buffer_append(out, " ", self->absent && !is_first);
    size_t start = out->count;
    for (size_t at = 0; at < name.size;) {
        int32_t code = unicode_next(name.text, &at);
        if (code != self->from)
            unicode_append(out, code);
        else if (!(is_first && self->drops_first))
            unicode_append(out, self->to);
    }
    if (self->byte_level)
        undo_alphabet(out, start);
    if (self->byte_fallback)
        undo_byte_token(out, start);
    out->items[out->count] = '\0';
}

void detokenizer_strip(const detokenizer *self, buffer *out, size_t start) {
    size_t end = start;
    while (end < out->count && end - start < self->strip_limit && out->items[end] == self->stripped)
        end++;
    memmove(out->items + start, out->items + end, out->count - end + 1);
    out->count -= end - start;
}
