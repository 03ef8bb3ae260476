/* Comparing and trimming borrowed text, for templates and chats. White space needs unicode_prepare. */
#pragma once

#include <string.h>

#include "text/unicode.h"

#define SLICE(literal) ((text_slice){literal, sizeof(literal) - 1})
/* The arguments of "%.*s", cut to a length that suits a message. */
#define SHOWN(slice) (int)MIN((slice).size, 400), (slice).text

static inline text_slice slice_from(const char *text) {
    return (text_slice){text, strlen(text)};
}

static inline bool slice_equal(text_slice a, text_slice b) {
    return a.size == b.size && (!a.size || memcmp(a.text, b.text, a.size) == 0);
}

static inline bool slice_is(text_slice slice, const char *word) {
    return slice_equal(slice, slice_from(word));
}

static inline bool slice_has_at(text_slice slice, size_t at, text_slice part) {
    return at <= slice.size && part.size <= slice.size - at && slice_equal(slice_cut(slice, at, at + part.size), part);
}

/* False for an empty ending. */
static inline bool slice_ends_with(text_slice slice, text_slice ending) {
    return ending.size && slice.size >= ending.size && slice_has_at(slice, slice.size - ending.size, ending);
}

static inline bool is_python_space(int32_t code) {
    return (code >= 0x1c && code <= 0x1f) || (unicode_classes[code] & UNICODE_SPACE);
}

/* Where the white space that starts at `at` ends. */
static inline size_t slice_skip_spaces(text_slice slice, size_t at) {
    for (size_t next = at; next < slice.size && is_python_space(unicode_next(slice.text, &next));)
        at = next;
    return at;
}

/* Without the white space at its end. */
static inline size_t slice_trimmed_size(text_slice slice) {
    size_t at = slice.size;
    for (size_t earlier = at; earlier > 0 && is_python_space(unicode_previous(slice.text, &earlier));)
        at = earlier;
    return at;
}

/* Without the white space at either end. */
static inline text_slice slice_trimmed(text_slice slice) {
    slice.size = slice_trimmed_size(slice);
    return slice_cut(slice, slice_skip_spaces(slice, 0), slice.size);
}
