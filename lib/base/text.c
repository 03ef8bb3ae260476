#include "base/text.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <strings.h>
#include <utf8proc.h>

bool text_ends(const char *text, const char *suffix) {
    size_t size = strlen(text), tail = strlen(suffix);
    return size >= tail && strcasecmp(text + size - tail, suffix) == 0;
}

char *text_copy(const char *text) {
    return text_format("%s", text);
}

char *text_format(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text;
    if (vasprintf(&text, format, arguments) < 0)
        die("out of memory while formatting text");
    va_end(arguments);
    return text;
}

char *text_trimmed(const char *text, size_t size) {
    while (size && isspace((unsigned char)text[0]))
        text++, size--;
    while (size && isspace((unsigned char)text[size - 1]))
        size--;
    return memcpy(NEW_ARRAY(char, size + 1), text, size);
}

text_list text_split(const char *text, char separator) {
    text_list list = {0};
    for (;;) {
        const char *end = strchrnul(text, separator);
        PUSH(&list, text_trimmed(text, (size_t)(end - text)));
        if (!*end)
            return list;
        text = end + 1;
    }
}

void text_list_free(text_list *list) {
    EACH (item, list)
        free(*item);
    free(list->items);
    *list = (text_list){0};
}

static ssize_t next_character(const char *text, size_t size, int32_t *code) {
    return utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)size, code);
}

size_t text_valid_utf8(const char *text, size_t size) {
    size_t at = 0;
    while (at < size) {
        int32_t code;
        ssize_t length = (unsigned char)text[at] < 0x80 ? 1 : next_character(text + at, size - at, &code);
        if (length <= 0)
            break;
        at += (size_t)length;
    }
    return at;
}

/* These reverse the text that follows them. */
static bool overrides_direction(int32_t code) {
    return (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

/* The direction marks that ordinary text may have, and Unicode's own line breaks. */
static bool rearranges_line(int32_t code) {
    return code == 0x61c || code == 0x200e || code == 0x200f || code == 0x2028 || code == 0x2029;
}

char *text_printable(const char *text, size_t size, bool keep_lines) {
    buffer out = {0};
    buffer_append(&out, "", 0);
    for (size_t at = 0; at < size;) {
        int32_t code = 0;
        ssize_t length = next_character(text + at, size - at, &code);
        bool control = code < 0x20 || (code >= 0x7f && code < 0xa0) || overrides_direction(code) ||
                       (!keep_lines && rearranges_line(code));
        if (length > 0 && (!control || (keep_lines && (code == '\n' || code == '\t')))) {
            buffer_append(&out, text + at, (size_t)length);
            at += (size_t)length;
        } else {
            buffer_print(&out, "\\x%02x", (unsigned char)text[at++]);
        }
    }
    return out.items;
}

void text_print_line(FILE *to, const char *format, ...) {
    char line[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    char *safe = text_printable(line, strlen(line), false);
    fprintf(to, "%s\n", safe);
    free(safe);
}

static size_t edit_distance(const char *a, const char *b) {
    size_t columns = strlen(b), *row = NEW_ARRAY(size_t, columns + 1);
    for (size_t j = 0; j <= columns; j++)
        row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= columns; j++) {
            size_t replace = diagonal + (tolower((unsigned char)*a) != tolower((unsigned char)b[j - 1]));
            diagonal = row[j];
            row[j] = MIN(replace, MIN(row[j], row[j - 1]) + 1);
        }
    }
    size_t distance = row[columns];
    free(row);
    return distance;
}

void nearest_offer(nearest_name *search, const char *candidate) {
    size_t distance = edit_distance(search->wanted, candidate);
    if (text_starts(search->wanted, candidate) || text_starts(candidate, search->wanted))
        distance = MIN(distance, 2); /* batch_size for batch */
    if (distance <= MAX(2, strlen(search->wanted) / 3) && (!search->best || distance < search->distance)) {
        search->best = candidate;
        search->distance = distance;
    }
}

figure figure_bytes(int64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    figure out;
    snprintf(out.text, sizeof out.text, "%.*f %s", unit ? 1 : 0, value, units[unit]);
    return out;
}

figure figure_count(int64_t count) {
    char digits[24];
    int length = snprintf(digits, sizeof digits, "%" PRId64, count), used = 0;
    figure out = {{0}};
    for (int i = 0; i < length; i++) {
        if (i && digits[i - 1] != '-' && (length - i) % 3 == 0)
            out.text[used++] = ',';
        out.text[used++] = digits[i];
    }
    return out;
}

figure figure_seconds(double seconds) {
    int whole = (int)MAX(MIN(seconds + 0.5, 2e9), 0);
    figure out;
    if (whole < 60)
        snprintf(out.text, sizeof out.text, "%.*fs", seconds < 10 ? 1 : 0, seconds);
    else if (whole < 3600)
        snprintf(out.text, sizeof out.text, "%dm%02ds", whole / 60, whole % 60);
    else if (whole < 86400)
        snprintf(out.text, sizeof out.text, "%dh%02dm", whole / 3600, whole / 60 % 60);
    else
        snprintf(out.text, sizeof out.text, "%dd%02dh", whole / 86400, whole / 3600 % 24);
    return out;
}

static bool is_exact(figure *out, int digits, double value) {
    snprintf(out->text, sizeof out->text, "%.*g", digits, value);
    return strtod(out->text, NULL) == value;
}

figure figure_exact(double value) {
    figure out;
    if (is_exact(&out, 6, value))
        return out;
    for (int digits = is_exact(&out, 15, value) ? 7 : 16; !is_exact(&out, digits, value) && digits < 17;)
        digits++;
    return out;
}
