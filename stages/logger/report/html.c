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

/* The last slash of the absolute path that starts here, or NULL. A folder's name may have spaces in it. */
static const char *end_of_folders(const char *at) {
    const char *last = NULL;
    for (const char *next = at + 1; *at == '/' && *next && !strchr(",;:\"'<>=()", *next); next++) {
        if (*next == ' ' && (next == at + 1 || next[1] == '/'))
            break;
        if (*next == '/' && next[1] && next[1] != ' ')
            last = next;
    }
    return last;
}

/* A page is passed on to others, who need not learn the names of the user's folders. */
static char *presentable(const char *text, size_t size) {
    char *printable = text_printable(text, size, false);
    buffer out = {0};
    buffer_append(&out, "", 0);
    for (const char *at = printable; *at; at++) {
        const char *last = at == printable || strchr(" =,\"'`(<>", at[-1]) ? end_of_folders(at) : NULL;
        if (last) {
            buffer_print(&out, "…");
            at = last;
        }
        buffer_append(&out, at, 1);
    }
    free(printable);
    return out.items;
}

/* Takes over the text. */
static void append_cut(buffer *out, char *safe, size_t most_bytes) {
    size_t size = text_valid_utf8(safe, MIN(strlen(safe), most_bytes));
    append_escaped(out, safe, size);
    if (safe[size])
        buffer_print(out, "…");
    free(safe);
}

void html_text_cut(buffer *out, const char *text, size_t most_bytes) {
    append_cut(out, presentable(text, strlen(text)), most_bytes);
}

void html_name(buffer *out, const char *text, size_t most_bytes) {
    append_cut(out, text_printable(text, strlen(text), false), most_bytes);
}

void html_text(buffer *out, const char *text) {
    html_text_cut(out, text, SIZE_MAX);
}

void html_lines(buffer *out, const char *text, size_t size) {
    for (size_t at = 0; at < size;) {
        const char *end = memchr(text + at, '\n', size - at);
        size_t length = end ? (size_t)(end - text) - at : size - at;
        char *safe = presentable(text + at, length);
        append_escaped(out, safe, strlen(safe));
        buffer_append(out, "\n", 1);
        free(safe);
        at += length + 1;
    }
}
