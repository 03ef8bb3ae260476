/* Characters as the reference sees them. Its parts carry tables of different Unicode versions (16 for regular
 * expressions, 17 for Digits, 9 for normal forms and 8 for Punctuation), and these classes follow each of them. */
#pragma once

#include "base/memory.h"

/* Borrowed UTF-8, valid unless said otherwise. It may hold NULs and need not end with one. */
typedef struct {
    const char *text;
    size_t size;
} text_slice;

enum {
    UNICODE_LETTER = 1,       /* \p{L} */
    UNICODE_NUMBER = 2,       /* \p{N} */
    UNICODE_SPACE = 4,        /* \s */
    UNICODE_WORD = 8,         /* \w */
    UNICODE_DIGIT = 16,       /* what Digits splits on */
    UNICODE_PUNCTUATION = 32, /* what Punctuation splits on */
    UNICODE_UNSETTLED = 64,   /* NFC may change it, move it or join it to what comes before */
    UNICODE_RECENT = 128,     /* unknown to the reference's NFC, which leaves it alone */
    UNICODE_MARK = 256,       /* \p{M} */
    UNICODE_UPPER = 512,      /* \p{Lu} and \p{Lt} */
    UNICODE_LOWER = 1024,     /* \p{Ll} */
};

/* The classes of each code point. Filled by unicode_prepare, which any thread may call at any time. */
extern uint16_t unicode_classes[0x110000];
void unicode_prepare(void);

/* The character at `*at`, which moves past it. */
static inline int32_t unicode_next(const char *text, size_t *at) {
    int32_t lead = (unsigned char)text[(*at)++];
    if (lead < 0x80)
        return lead;
    int more = 1 + (lead >= 0xe0) + (lead >= 0xf0);
    int32_t code = lead & (0x3f >> more);
    while (more--)
        code = code << 6 | (text[(*at)++] & 0x3f);
    return code;
}

static inline int32_t unicode_at(const char *text, size_t at) {
    return unicode_next(text, &at);
}

static inline bool unicode_is_trail(char byte) {
    return (byte & 0xc0) == 0x80;
}

/* The character that ends at `*at`, which moves to its start. */
static inline int32_t unicode_previous(const char *text, size_t *at) {
    while (unicode_is_trail(text[--*at]))
        continue;
    return unicode_at(text, *at);
}

static inline int32_t unicode_before(const char *text, size_t at) {
    return unicode_previous(text, &at);
}

/* The end of the run from `at` whose characters have, of the classes in `mask`, exactly `wanted`. */
static inline size_t unicode_run_end(text_slice slice, size_t at, int mask, int wanted) {
    for (size_t next = at; next < slice.size && (unicode_classes[unicode_next(slice.text, &next)] & mask) == wanted;)
        at = next;
    return at;
}

static inline text_slice slice_cut(text_slice slice, size_t start, size_t end) {
    return (text_slice){slice.text + start, end - start};
}

static inline text_slice slice_of(const buffer *bytes) {
    return (text_slice){bytes->items, bytes->count};
}

typedef struct {
    int32_t first, last;
} code_range;

/* The ranges are in ascending order. */
bool unicode_is_within(int32_t code, const code_range *ranges, size_t count);

/* The one character of `slice`, or -1 when it has none or several. */
int32_t unicode_only(text_slice slice);

/* These append to `out`. */
void unicode_append(buffer *out, int32_t code);
void unicode_replace(text_slice slice, int32_t from, int32_t to, buffer *out);
void unicode_nfc(text_slice slice, buffer *out);
void unicode_nfd(text_slice slice, buffer *out);
void unicode_nfkd(text_slice slice, buffer *out);

/* The ByteLevel alphabet, in which a printable character stands for each byte. alphabet_byte is -1 for others. */
int32_t alphabet_character(unsigned char byte);
int alphabet_byte(int32_t code);
void alphabet_spell(text_slice bytes, buffer *out);
