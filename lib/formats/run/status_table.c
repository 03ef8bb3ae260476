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
    int count = 0;
    for (; *text; text++)
        count += (*text & 0xc0) != 0x80;
    return count;
}

/* Numbers stand on the right. */
static void add_column(buffer *lines, size_t line_count, const json_t *column, const json_t *rows) {
    const char *name = json_get_text(column, "name");
    if (!name)
        return;
    text_list cells = {0};
    PUSH(&cells, title_text(name));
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

text_list status_table_lines(const json_t *table) {
    const json_t *columns = json_object_get(table, "columns"), *rows = json_object_get(table, "rows");
    const size_t count = 1 + MIN(json_array_size(rows), (size_t)STATUS_TABLE_MOST_ROWS);
    buffer *lines = NEW_ARRAY(buffer, count);
    for (size_t i = 0; count > 1 && i < MIN(json_array_size(columns), (size_t)STATUS_TABLE_MOST_COLUMNS); i++)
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
