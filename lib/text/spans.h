/* Comparing and trimming borrowed text, for templates and chats. White space needs unicode_prepare. */
#pragma once

#include <string.h>

#include "text/unicode.h"

#define SPAN(literal) ((text_span){literal, sizeof(literal) - 1})
/* The arguments of "%.*s", cut to a length that suits a message. */
#define SHOWN(span) (int)MIN((span).size, 400), (span).text

static inline text_span span_from(const char *text) {
    return (text_span){text, strlen(text)};
}

static inline bool span_equal(text_span a, text_span b) {
    return a.size == b.size && (!a.size || memcmp(a.text, b.text, a.size) == 0);
}

static inline bool span_is(text_span span, const char *word) {
    return span_equal(span, span_from(word));
}

static inline bool span_has_at(text_span span, size_t at, text_span part) {
    return at <= span.size && part.size <= span.size - at && span_equal(span_slice(span, at, at + part.size), part);
}

static inline bool is_python_space(int32_t code) {
    return (code >= 0x1c && code <= 0x1f) || (unicode_classes[code] & UNICODE_SPACE);
}

/* Where the white space that starts at `at` ends. */
static inline size_t span_skip_spaces(text_span span, size_t at) {
    for (size_t next = at; next < span.size && is_python_space(unicode_next(span.text, &next));)
        at = next;
    return at;
}

/* Without the white space at its end. */
static inline size_t span_trimmed_size(text_span span) {
    size_t at = span.size;
    for (size_t earlier = at; earlier > 0 && is_python_space(unicode_previous(span.text, &earlier));)
        at = earlier;
    return at;
}

/* Without the white space at either end. */
static inline text_span span_trimmed(text_span span) {
    span.size = span_trimmed_size(span);
    return span_slice(span, span_skip_spaces(span, 0), span.size);
}
