#include "json_stream.h"

#include <string.h>

static bool is_among(char c, const char *set) {
    return c && strchr(set, c);
}

bool json_stream_is_needed(const char *head) {
    head += strspn(head, " \t\r\n");
    const char *newline = strchr(head, '\n'), *last = newline;
    if (*head != '{' || !newline)
        return *head == '[';
    while (is_among(*last, " \t\r\n"))
        last--;
    /* A line that was merely cut short is not followed by an indented one. */
    return last == head || (is_among(*last, ",[{") && is_among(newline[1], " \t\""));
}

static size_t skip_gap(json_stream *stream, const char *text, size_t size) {
    size_t at = 0;
    for (; at < size; at++) {
        if (text[at] == (stream->in_array ? ']' : '['))
            stream->in_array = !stream->in_array;
        else if (!is_among(text[at], " \t\r\n,"))
            break;
    }
    return at;
}

/* The length of the value that `text` starts with; 0 if it does not end there. */
static size_t measure_value(const char *text, size_t size) {
    bool quoted = false;
    int64_t depth = 0;
    for (size_t at = 0; at < size; at++) {
        char c = text[at];
        if (quoted && c == '\n') /* a quote is missing, and what follows would be read inside out */
            return at + 1;
        if (quoted && c == '\\')
            at++;
        else if (c == '"')
            quoted = !quoted;
        else if (quoted)
            continue;
        else if (depth == 0 && at > 0 && is_among(c, ",]\n"))
            return at;
        else if (c == '{' || c == '[')
            depth++;
        else if ((c == '}' || c == ']') && --depth <= 0)
            return at + 1;
    }
    return 0;
}

bool json_stream_next(json_stream *stream, const char *text, size_t size, bool last, json_span *span) {
    span->start = skip_gap(stream, text, size);
    size_t length = measure_value(text + span->start, size - span->start);
    span->end = length || !last ? span->start + length : size;
    stream->count += span->end > span->start;
    return span->end > span->start;
}
