#include "text/tokenizer/parts/charsmap.h"

#include <nettle/base64.h>
#include <string.h>
#include <utf8proc.h>

enum { UNIT_BYTES = 4 };
/* This bounds how much a text can grow. The longest of NFKC has 33. */
enum { MOST_REPLACEMENT_BYTES = 128 };
/* A longer grapheme is looked up only character by character. */
enum { MOST_GRAPHEME_BYTES = 5 };

static uint32_t word_at(const char *bytes, size_t index) {
    uint32_t word;
    memcpy(&word, bytes + index * UNIT_BYTES, sizeof word);
    return word;
}

static bool check_replacements(text_slice all, error *err) {
    for (size_t at = 0, start = 0; at < all.size;) {
        int32_t code;
        const utf8proc_ssize_t size =
            utf8proc_iterate((const utf8proc_uint8_t *)all.text + at, (utf8proc_ssize_t)(all.size - at), &code);
        if (size < 0)
            return fail(err, ERR_INPUT, "a replacement in precompiled_charsmap is not UTF-8");
        at += (size_t)size;
        if (!code)
            start = at;
        if (at - start > MOST_REPLACEMENT_BYTES)
            return fail(err, ERR_INPUT, "a replacement of more than %d bytes is not supported", MOST_REPLACEMENT_BYTES);
    }
    return true;
}

bool charsmap_read(charsmap *self, const json_t *part, error *err) {
    const text_slice coded = part_slice(json_object_get(part, "precompiled_charsmap"));
    size_t size = BASE64_DECODE_LENGTH(coded.size);
    self->bytes = NEW_ARRAY(char, size + 1); /* the NUL ends the last replacement */
    struct base64_decode_ctx decoder;
    base64_decode_init(&decoder);
    if (!coded.text || !base64_decode_update(&decoder, &size, (uint8_t *)self->bytes, coded.size, coded.text))
        return fail(err, ERR_INPUT, "precompiled_charsmap must be a string of base64");
    self->unit_count = size >= UNIT_BYTES ? word_at(self->bytes, 0) / UNIT_BYTES : 0;
    const size_t start = (self->unit_count + 1) * UNIT_BYTES;
    if (!self->unit_count || start > size)
        return fail(err, ERR_INPUT, "precompiled_charsmap is cut short");
    self->replacements = (text_slice){self->bytes + start, size - start};
    return check_replacements(self->replacements, err);
}

void charsmap_free(charsmap *self) {
    free(self->bytes);
}

/* A unit holds a label (its low byte and its top bit), whether a key ends at it, and the offset to its children. The
 * child for the byte 0 holds a value instead. A place outside the trie reads as a unit that nothing matches. */
static uint32_t unit_at(const charsmap *self, size_t place) {
    return place < self->unit_count ? word_at(self->bytes, place + 1) : UINT32_MAX;
}

static size_t unit_offset(uint32_t unit) {
    return (size_t)(unit >> 10) << ((unit & 0x200) >> 6);
}

/* The replacement of the shortest key that starts `text`, which then stands for all of it; or NULL. */
static const char *replacement_for(const charsmap *self, text_slice text) {
    size_t place = unit_offset(unit_at(self, 0));
    for (size_t at = 0; at < text.size && text.text[at]; at++) {
        const unsigned char byte = (unsigned char)text.text[at];
        const uint32_t unit = unit_at(self, place ^ byte);
        if ((unit & 0x800000FF) != byte)
            return NULL;
        place ^= byte ^ unit_offset(unit);
        if (unit & 0x100) {
            const size_t start = unit_at(self, place) & INT32_MAX;
            const char *all = self->replacements.text;
            return start < self->replacements.size && !unicode_is_trail(all[start]) ? all + start : NULL;
        }
    }
    return NULL;
}

/* The reference's graphemes follow Unicode 17, and its patterns, and so unicode_classes, Unicode 16. */
static bool is_mark_of_unicode_17(int32_t code) {
    static const int32_t ranges[][2] = {{0x1acf, 0x1add},   {0x1ae0, 0x1aeb},   {0x10efa, 0x10efb}, {0x11b60, 0x11b67},
                                        {0x1e6e3, 0x1e6e3}, {0x1e6e6, 0x1e6e6}, {0x1e6ee, 0x1e6ef}, {0x1e6f5, 0x1e6f5}};
    for (size_t i = 0; i < COUNT(ranges); i++)
        if (code >= ranges[i][0] && code <= ranges[i][1])
            return true;
    return false;
}

/* A character that utf8proc joins to graphemes as Unicode 17 joins this one. */
static int32_t known_alike(int32_t code) {
    if (code == 0x113d1 || code == 0x11a3a) /* the first has become a prefix, and the second is one no longer */
        return code == 0x113d1 ? 0x600 : 'a';
    const bool is_new = utf8proc_category(code) == UTF8PROC_CATEGORY_CN;
    return is_new && (unicode_classes[code] & UNICODE_MARK || is_mark_of_unicode_17(code)) ? 0x300 : code;
}

static size_t grapheme_end(text_slice text, size_t at) {
    utf8proc_int32_t state = 0;
    int32_t before = unicode_next(text.text, &at);
    for (size_t next = at; at < text.size; at = next) {
        const int32_t after = unicode_next(text.text, &next);
        if ((before | after) < 0x80 ? before != '\r' || after != '\n'
                                    : utf8proc_grapheme_break_stateful(known_alike(before), known_alike(after), &state))
            break;
        before = after;
    }
    return at;
}

static bool append_replaced(const charsmap *self, text_slice text, buffer *out) {
    const char *replacement = replacement_for(self, text);
    if (replacement)
        buffer_append(out, replacement, strlen(replacement));
    return replacement;
}

void charsmap_apply(const charsmap *self, text_slice text, buffer *out) {
    for (size_t start = 0, end; start < text.size; start = end) {
        end = grapheme_end(text, start);
        if (end - start <= MOST_GRAPHEME_BYTES && append_replaced(self, slice_cut(text, start, end), out))
            continue;
        for (size_t at = start, next = start; at < end; at = next) {
            unicode_next(text.text, &next);
            if (!append_replaced(self, slice_cut(text, at, next), out))
                buffer_append(out, text.text + at, next - at);
        }
    }
}
