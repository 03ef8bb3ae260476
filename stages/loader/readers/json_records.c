#include "json_records.h"

#include <errno.h>
#include <math.h>

#define DIGITS "0123456789"

static bool is_too_large(const char *number) {
    char *end;
    errno = 0;
    if (!number[strspn(number, "-" DIGITS)])
        return strtoll(number, &end, 10) && errno == ERANGE && !*end;
    return !number[strspn(number, "+-.eE" DIGITS)] && isinf(strtod(number, &end)) && !*end;
}

/* Copies the text with those numbers respelled. It keeps the lines, so that an error names the right one. A
 * number in a tool call's arguments is left to fail, since a template would write its digits in quotes. */
static buffer respell_numbers(const char *text, size_t size) {
    buffer out = {0}, word = {0};
    int64_t argument_depth = 0;
    bool follows_arguments = false;
    for (size_t at = 0, end; at < size; at = end) {
        end = at + 1;
        if (text[at] == '"') {
            while (end < size && text[end] != '"')
                end += text[end] == '\\' ? 2 : 1;
            end = MIN(end + 1, size);
        } else if (text[at] && strchr("-NI" DIGITS, text[at])) {
            while (end < size && !strchr(",:]}\" \t\r\n", text[end]))
                end++;
        }
        word.count = 0;
        buffer_append(&word, text + at, end - at);
        if (argument_depth || follows_arguments)
            argument_depth += (text[at] == '{') - (argument_depth && text[at] == '}');
        follows_arguments =
            text_equal(word.items, "\"arguments\"") || (follows_arguments && strchr(": \t\n", text[at]));
        if (text_equal(word.items, "NaN") || text_equal(word.items + (*word.items == '-'), "Infinity"))
            buffer_print(&out, "null");
        else if (!argument_depth && is_too_large(word.items))
            buffer_print(&out, "\"%s\"", word.items);
        else
            buffer_append(&out, word.items, word.count);
    }
    free(word.items);
    return out;
}

json_t *json_records_load(const char *text, size_t size, json_error_t *problem) {
    const size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES;
    json_t *value = json_loadb(text, size, flags, problem);
    if (value || !size)
        return value;
    buffer respelled = respell_numbers(text, size);
    value = json_loadb(respelled.items, respelled.count, flags, problem);
    free(respelled.items);
    return value;
}

bool json_has_huge_number(const json_t *text) {
    json_error_t problem;
    json_t *value = json_is_string(text) ? json_loads(json_string_value(text), 0, &problem) : json_null();
    json_decref(value);
    return !value && json_error_code(&problem) == json_error_numeric_overflow;
}

bool json_is_python_literal(const char *text, size_t size) {
    size_t at = 0;
    while (at < size && text[at] && strchr("[ \t\n", text[at]))
        at++;
    return size - at > 2 && text[at] == '{' && text[at + 1] == '\'';
}

/* ---- One value for all records ---- */

static json_t *first_member(json_t *object) {
    return json_object_iter_value(json_object_iter(object));
}

/* pandas keys its rows by their numbers. */
static bool is_numbered(json_t *object) {
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value)
        if (!*key || key[strspn(key, DIGITS)])
            return false;
    return json_object_size(object) > 0;
}

/* {"text": {"0": ..., "1": ...}, ...} */
static json_t *of_numbered_columns(json_t *table) {
    json_t *rows = json_object(), *column, *cell, *records = json_array();
    const char *name, *number;
    json_object_foreach (table, name, column) {
        if (!is_numbered(column)) {
            json_object_clear(rows);
            break;
        }
        json_object_foreach (column, number, cell) {
            if (!json_object_get(rows, number))
                json_object_set_new(rows, number, json_object());
            json_object_set(json_object_get(rows, number), name, cell);
        }
    }
    json_object_foreach (rows, number, cell)
        json_array_append(records, cell);
    json_decref(rows);
    return records;
}

/* {"0": {"text": ...}, "1": ...} */
static json_t *of_numbered_rows(json_t *table) {
    json_t *records = json_array(), *row;
    const char *number;
    if (is_numbered(table) && json_is_object(first_member(table)))
        json_object_foreach (table, number, row)
            json_array_append(records, row);
    return records;
}

/* {"columns": ["text", ...], "data": [[...], ...]} */
static json_t *of_header_and_rows(json_t *table) {
    json_t *names = json_object_get(table, "columns"), *records = json_array(), *row, *name;
    size_t index, column;
    json_array_foreach (json_object_get(table, "data"), index, row) {
        json_t *record = json_object();
        json_array_foreach (names, column, name)
            json_object_set(record, json_string_value(name), json_array_get(row, column));
        json_array_append_new(records, record);
        if (!json_array_size(row) || json_object_size(record) != json_array_size(row)) {
            json_array_clear(records);
            break;
        }
    }
    return records;
}

/* {"text": [..., ...], ...}. A list of turns or of token ids is one record's. */
static json_t *of_listed_columns(json_t *table) {
    const size_t count = json_array_size(first_member(table));
    json_t *records = json_array(), *column;
    const char *name;
    json_object_foreach (table, name, column)
        if (json_array_size(column) != count || json_is_object(json_array_get(column, 0)))
            return records;
    if (json_is_number(json_array_get(field_find(table, "input_ids").value, 0)))
        return records;
    for (size_t row = 0; row < count; row++) {
        json_t *record = json_object();
        json_object_foreach (table, name, column)
            json_object_set(record, name, json_array_get(column, row));
        json_array_append_new(records, record);
    }
    return records;
}

/* {"version": 1, "data": [{...}, ...]}. What else the wrapper says, such as a system prompt, holds for each record,
 * unless it describes the whole set. */
static json_t *of_wrapper(json_t *wrapper) {
    json_t *records = json_array(), *list = NULL, *value, *record;
    const char *key;
    json_object_foreach (wrapper, key, value) {
        if (!json_is_object(json_array_get(value, 0)) || text_equal(key, "tools"))
            continue;
        if (list || field_find(json_array_get(value, 0), "role|from").value)
            return records; /* two lists may be two splits */
        list = value;
    }
    size_t index;
    json_array_foreach (list, index, record)
        json_object_foreach (wrapper, key, value)
            if (value != list && !json_is_number(value) && !field_is_among(key, "schema|description|citation|info") &&
                !json_object_get(record, key))
                json_object_set(record, key, value);
    json_array_extend(records, list);
    return records;
}

json_t *json_records_unwrap(const field_rules *rules, json_t *value) {
    static json_t *(*const layouts[])(json_t *) = {of_header_and_rows, of_numbered_columns, of_numbered_rows,
                                                   of_listed_columns, of_wrapper};
    record_fields found;
    error ignored;
    for (size_t i = 0; json_is_object(value) && i < COUNT(layouts); i++) {
        if (layouts[i] == of_wrapper && fields_detect(rules, value, &found, &ignored))
            break;
        json_t *records = layouts[i](value);
        if (json_array_size(records))
            return records;
        json_decref(records);
    }
    return NULL;
}
