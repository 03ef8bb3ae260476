#include "sample_text.h"

static char *printable_line(const char *text, size_t size) {
    buffer spaced = {0};
    for (size_t i = 0; i < size; i++)
        buffer_append(&spaced, text[i] == '\t' ? "    " : text + i, text[i] == '\t' ? 4 : 1);
    char *line = text_printable(spaced.items, spaced.count, false);
    free(spaced.items);
    return line;
}

text_list sample_lines(const json_t *text, size_t most_lines, size_t most_bytes, bool *is_cut) {
    const char *at = json_is_string(text) ? json_string_value(text) : "", *end = at + json_string_length(text);
    text_list lines = {0};
    do {
        const char *newline = memchr(at, '\n', (size_t)(end - at));
        const size_t size = (size_t)((newline ? newline : end) - at);
        char *line = printable_line(at, MIN(size, most_bytes + 1));
        *is_cut = strlen(line) > most_bytes;
        if (*is_cut)
            line[text_valid_utf8(line, most_bytes)] = '\0';
        most_bytes -= strlen(line);
        PUSH(&lines, line);
        at = newline ? newline + 1 : end;
    } while (at < end && !*is_cut && lines.count < most_lines);
    *is_cut |= at < end;
    return lines;
}
