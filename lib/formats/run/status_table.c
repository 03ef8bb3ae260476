#include "formats/run/status_table.h"

#include <ctype.h>
#include <math.h>

enum { MOST_CELL_BYTES = 200 };

static char *number_text(double value, const char *unit) {
    if (!(fabs(value) < 1e15))
        return text_format("%.3g", value);
    if (text_equal(unit, "share"))
        return text_format("%.1f%%", 100 * value);
    if (text_equal(unit, "seconds"))
        return text_copy(figure_seconds(value).text);
    if (text_equal(unit, "bytes"))
        return text_copy(figure_bytes(llround(value)).text);
    if (text_equal(unit, "count") || fabs(value) >= 100)
        return text_copy(figure_count(llround(value)).text);
    return text_format("%.3g", value);
}

static char *printable(const char *text) {
    return text_printable(text, strnlen(text, MOST_CELL_BYTES), false);
}

static char *cell_text(const json_t *value, const char *unit) {
    if (json_is_number(value))
        return number_text(json_number_value(value), unit);
    if (json_is_boolean(value))
        return text_copy(json_is_true(value) ? "yes" : "no");
    return printable(json_is_string(value) ? json_string_value(value) : "-");
}

static char *title_text(const char *name) {
    char *title = printable(name);
    for (char *at = title; *at; at++)
        *at = (char)(*at == '_' ? ' ' : toupper((unsigned char)*at));
    return title;
}

static int characters(const char *text) {
    return frame_width(&(frame){.style.unicode = true}, text);
}

/* Numbers stand on the right. */
static void add_column(buffer *lines, size_t line_count, const json_t *column, const json_t *rows) {
    const char *name = json_get_text(column, "name");
    if (!name)
        return;
    text_list cells = {0};
    PUSH(&cells, json_get_text(column, "title") ? printable(json_get_text(column, "title")) : title_text(name));
    bool numbers = json_get_text(column, "unit");
    for (size_t row = 0; row + 1 < line_count; row++) {
        const json_t *value = json_object_get(json_array_get(rows, row), name);
        numbers |= json_is_number(value);
        PUSH(&cells, cell_text(value, json_get_text(column, "unit")));
    }
    int width = 0;
    EACH (cell, &cells)
        width = MAX(width, characters(*cell));
    for (size_t i = 0; i < line_count; i++) {
        const int gap = width - characters(cells.items[i]);
        buffer_print(&lines[i], "%*s%s%*s  ", numbers ? gap : 0, "", cells.items[i], numbers ? 0 : gap, "");
    }
    text_list_free(&cells);
}

/* The first column, and those from `first` up to `end`. */
static text_list lines_of(const json_t *table, size_t first, size_t end) {
    const json_t *columns = json_object_get(table, "columns"), *rows = json_object_get(table, "rows");
    const size_t count = 1 + MIN(json_array_size(rows), (size_t)STATUS_TABLE_MOST_ROWS);
    buffer *lines = NEW_ARRAY(buffer, count);
    for (size_t i = 0; count > 1 && i < MIN(json_array_size(columns), end); i = i ? i + 1 : first)
        add_column(lines, count, json_array_get(columns, i), rows);
    text_list out = {0};
    for (size_t i = 0; i < count && lines[i].items; i++) {
        while (lines[i].count && lines[i].items[lines[i].count - 1] == ' ')
            lines[i].items[--lines[i].count] = '\0';
        PUSH(&out, lines[i].items);
    }
    free(lines);
    return out;
}

text_list status_table_lines(const json_t *table) {
    return lines_of(table, 1, STATUS_TABLE_MOST_COLUMNS);
}

static bool fits(const json_t *table, size_t first, size_t end, int width) {
    text_list lines = lines_of(table, first, end);
    int widest = 0;
    EACH (line, &lines)
        widest = MAX(widest, characters(*line));
    text_list_free(&lines);
    return widest <= width;
}

text_list status_table_fitted(const json_t *table, int width) {
    const size_t count = json_array_size(json_object_get(table, "columns"));
    text_list out = {0};
    size_t first = 1;
    do {
        size_t end = first + 1;
        while (end < count && fits(table, first, end + 1, width))
            end++;
        text_list lines = lines_of(table, first, end);
        if (out.count && lines.count)
            PUSH(&out, text_copy(""));
        EACH (line, &lines)
            PUSH(&out, *line);
        free(lines.items);
        first = end;
    } while (first < count);
    return out;
}

bool status_is_live(const char *state) {
    return text_equal(state, "starting") || text_equal(state, "running") || text_equal(state, "paused");
}

ink status_ink(const char *state) {
    return text_equal(state, "running") || text_equal(state, "finished") ? INK_GOOD
           : text_equal(state, "failed")                                 ? INK_BAD
                                                                         : INK_WARNING;
}
