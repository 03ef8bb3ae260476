#include "html.h"

static void append_escaped(buffer *out, const char *printable, size_t size) {
    static const char special[] = "&<>\"'";
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&quot;", "&#39;"};
    for (size_t i = 0; i < size; i++) {
        const char *found = strchr(special, printable[i]);
        if (found)
            buffer_print(out, "%s", entities[found - special]);
        else
            buffer_append(out, printable + i, 1);
    }
}

void html_text_cut(buffer *out, const char *text, size_t most_bytes) {
    char *safe = text_printable(text, strlen(text), false);
    size_t size = text_valid_utf8(safe, MIN(strlen(safe), most_bytes));
    append_escaped(out, safe, size);
    if (safe[size])
        buffer_print(out, "…");
    free(safe);
}

void html_text(buffer *out, const char *text) {
    html_text_cut(out, text, SIZE_MAX);
}

void html_lines(buffer *out, const char *text, size_t size) {
    for (size_t at = 0; at < size;) {
        const char *end = memchr(text + at, '\n', size - at);
        size_t length = end ? (size_t)(end - text) - at : size - at;
        char *safe = text_printable(text + at, length, false);
        append_escaped(out, safe, strlen(safe));
        buffer_append(out, "\n", 1);
        free(safe);
        at += length + 1;
    }
}
