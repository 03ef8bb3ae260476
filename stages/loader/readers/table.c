#include "table.h"

#include <strings.h>

#include "base/file.h"
#include "json_records.h"
#include "stages/loader/records/key_spelling.h"
#include "text/unicode.h"

static text_list cell_names(const csv_row *row) {
    text_list names = {0};
    for (size_t i = 0; i < row->ends.count; i++)
        PUSH(&names, table_cell_name(row, i));
    return names;
}

/* The first column of that name in any letter case, or else the number of columns. */
static size_t find_name(const text_list *names, const char *name) {
    size_t index = 0;
    while (index < names->count && strcasecmp(name, names->items[index]) != 0)
        index++;
    return index;
}

static bool check_names(const text_list *names, const field_rules *fields, error *err) {
    for (size_t i = 0; i < names->count; i++)
        if (fields_know(fields, names->items[i]) && find_name(names, names->items[i]) < i)
            return fail(err, ERR_INPUT, "columns %zu and %zu are both named `%s`",
                        find_name(names, names->items[i]) + 1, i + 1, names->items[i]);
    return true;
}

bool table_open(table *self, const table_source *source, char separator, error *err) {
    table_layout layout;
    if (!table_layout_find(source, separator, &layout, err))
        return false;
    self->dialect = layout.dialect;
    self->fields = source->fields;
    self->keeps_empty_rows = source->files->keeps_empty_rows;
    if (!layout.has_header)
        return true;
    layout.dialect.trims = true;
    csv_row_read(&self->row, &layout.dialect, source->head->items + layout.header_start,
                 source->head->count - layout.header_start, true);
    self->above_bytes = layout.header_start + self->row.used_bytes;
    self->names = cell_names(&self->row);
    return check_names(&self->names, self->fields, err) || wrap(err, "%s", source->path);
}

/* ---- Later headers, where tables were joined ---- */

/* A quick test that nearly every row of data fails. */
static bool may_be_header(const table *self) {
    enum { LONGEST_NAME_BYTES = 256 };
    bool may = false;
    for (size_t i = 0, size; !may && self->row.ends.count > 1 && i < self->row.ends.count; i++) {
        csv_row_cell(&self->row, i, &size);
        if (!size || size > LONGEST_NAME_BYTES)
            continue;
        char *name = table_cell_name(&self->row, i);
        may = fields_know(self->fields, name) || (i < self->names.count && text_equal(name, self->names.items[i]));
        free(name);
    }
    return may;
}

/* Whether `names` has each column that records are read by. One word alone could be a text, so it takes two. */
static bool has_same_fields(const table *self, const text_list *names) {
    size_t shared = 0, shared_named = 0;
    EACH (name, &self->names) {
        const bool is_shared = find_name(names, *name) < names->count;
        if (!is_shared && fields_know(self->fields, *name))
            return false;
        shared += is_shared;
        shared_named += is_shared && **name;
    }
    return shared_named > 1 || (shared == self->names.count && shared == names->count);
}

static bool has_several_fields(const table *self, const text_list *names) {
    size_t known = 0;
    for (size_t i = 0; i < names->count; i++)
        known += fields_know(self->fields, names->items[i]) && find_name(names, names->items[i]) == i;
    return known > 1 && table_row_names_a_record(&self->row, self->fields);
}

/* Whether the row is a header of the same fields, whose order then holds for the rows below. A header of other fields
 * could also be a row of data, so nothing below it can be read safely. */
static bool take_header(table *self) {
    if (!may_be_header(self))
        return false;
    text_list names = cell_names(&self->row);
    error ignored;
    const bool is_same = has_same_fields(self, &names) && check_names(&names, self->fields, &ignored);
    self->is_below_other_header = !is_same && (self->is_below_other_header || has_several_fields(self, &names));
    text_list_free(is_same ? &self->names : &names);
    if (is_same)
        self->names = names;
    return is_same;
}

/* ---- Rows ---- */

/* pandas reads a column without a name as `Unnamed: N`, and saves it so. Number 0 is its own index. */
static bool is_unnamed(const char *name) {
    return !*name || (text_starts(name, "Unnamed: ") && !text_starts(name, "Unnamed: 0"));
}

/* A separator that lacks its quotes moves the end of a text into the columns after the `named` ones. */
static char *find_spill(const table *self, size_t named) {
    for (size_t i = named, size; i < MIN(self->names.count, self->row.ends.count); i++) {
        if (strspn(csv_row_cell(&self->row, i, &size), " \t\r") == size)
            continue;
        const file_path name =
            *self->names.items[i] ? path_format("%s", self->names.items[i]) : path_format("column_%zu", i + 1);
        if (!field_is_listed(&self->fields->ignored, name.text) && !fields_know(self->fields, name.text))
            return text_format("cell %zu is filled, and its column has no name; a text that holds the separator must "
                               "be in quotes. If the cell is no part of a text, add `%s` to %s",
                               i + 1, name.text, key_spelling(self->fields, "ignore_fields").text);
    }
    return NULL;
}

/* Whether the cell goes on as a sentence does after a comma: with a space, and outside quotes. */
static bool continues_text(const table *self, text_slice line, size_t index) {
    size_t size;
    const char *cell = csv_row_cell(&self->row, index, &size);
    if (self->dialect.separator == '\t' || *cell != ' ' || strspn(cell, " \t\r") == size)
        return false;
    char *unquoted = text_format("%c%s", self->dialect.separator, cell);
    const bool found = memmem(line.text, line.size, unquoted, strlen(unquoted));
    free(unquoted);
    return found;
}

/* A separator that lacks its quotes may also move the end of a text into a named column, if the row's last cell was to
 * be empty. Then the row is wider than the rows above it, or a column that is not read starts with a space. */
static char *find_shift(table *self, text_slice line) {
    const size_t width = self->names.count, cells = self->row.ends.count;
    size_t spaced = 0, unread = 0, last_size = 0;
    for (size_t i = 1, size; i < MIN(width, cells); i++) {
        const char *name = self->names.items[i];
        const bool continues = continues_text(self, line, i);
        self->has_tight_row |= *csv_row_cell(&self->row, i, &size) != ' ';
        spaced = !spaced && continues ? i : spaced;
        if (continues && fields_know(self->fields, self->names.items[i - 1]) && !fields_know(self->fields, name) &&
            !is_unnamed(name) && !field_is_listed(&self->fields->ignored, name))
            unread = i;
    }
    if (width && cells >= width)
        csv_row_cell(&self->row, width - 1, &last_size);
    self->has_open_end |= cells == width && !last_size;
    if (cells > width && last_size && (self->has_open_end || (spaced && self->has_tight_row)))
        return text_format(
            "the row has %zu cells and the header %zu; a text that holds the separator must be in quotes", cells,
            width);
    if (unread && self->has_tight_row)
        return text_format("`%s` starts with a space, as if it went on from `%s`; a text that holds the separator must "
                           "be in quotes. If the cell is no part of a text, add `%s` to %s",
                           self->names.items[unread], self->names.items[unread - 1], self->names.items[unread],
                           key_spelling(self->fields, "ignore_fields").text);
    return NULL;
}

/* What pandas makes of a list of turns when it writes a table. */
static bool holds_python_turns(const char *cell, size_t size) {
    return *cell == '[' && json_is_python_literal(cell, size) &&
           ((strstr(cell, "'role': '") && strstr(cell, "'content': ")) ||
            (strstr(cell, "'from': '") && strstr(cell, "'value': ")));
}

/* NULL if the row fits the header. */
static char *find_fault(table *self, text_slice line) {
    const csv_row *row = &self->row;
    size_t valid = text_valid_utf8(row->cells.items, row->cells.count), named = self->names.count;
    while (named && is_unnamed(self->names.items[named - 1]))
        named--;
    if (valid < row->cells.count)
        return text_format("the byte 0x%02x is not valid UTF-8; " ENCODING_ADVICE,
                           (unsigned char)row->cells.items[valid], key_spelling(self->fields, "encoding").text);
    if (self->is_below_other_header)
        return text_format(
            "a second header names other fields than the first; keep each table in a file of its own. If "
            "that row is data, name the columns in keys such as %s",
            key_spelling(self->fields, self->fields->classifies ? "text_field" : "prompt_field").text);
    if (row->ends.count < named)
        return text_format("the row has %zu of the header's %zu cells", row->ends.count, named);
    if (!table_row_is_blank(row, self->names.count))
        return text_format(
            "the row has %zu cells and the header %zu; a text that holds the separator must be in quotes",
            row->ends.count, self->names.count);
    for (size_t i = 0, size; i < named; i++) {
        const char *cell = csv_row_cell(row, i, &size);
        if (fields_know(self->fields, self->names.items[i]) && holds_python_turns(cell, size))
            return text_format("the list in `%s` " PYTHON_LITERAL_ADVICE, self->names.items[i]);
    }
    char *spill = find_spill(self, named);
    return spill ? spill : find_shift(self, line);
}

/* A cell has no type, so lists of token ids are written as JSON. A classifier's empty `labels` are no class. */
static json_t *cell_value(const field_rules *fields, const char *name, const char *text, size_t size) {
    json_t *list = *text == '[' && fields_hold_ids(name) ? json_loadb(text, size, 0, NULL) : NULL;
    if (list)
        return list;
    const bool is_label = fields->classifies && field_is_among(name, "labels");
    return !size && fields_hold_ids(name) && !is_label ? json_null() : json_stringn_nocheck(text, size);
}

/* A column without a name of its own is called by its number, unless it is the row numbers that pandas and R write. */
static json_t *make_record(const table *self) {
    json_t *record = json_object();
    for (size_t i = 0, size; i < MIN(self->names.count, self->row.ends.count); i++) {
        const char *name = self->names.items[i], *text = csv_row_cell(&self->row, i, &size);
        if (*name && !json_object_get(record, name))
            json_object_set_new(record, name, cell_value(self->fields, name, text, size));
        else if (strspn(text, " 0123456789") < size)
            json_object_set_new(record, path_format("column_%zu", i + 1).text, json_stringn_nocheck(text, size));
    }
    return record;
}

file_path table_column_key(const table *self, size_t index) {
    const text_list *names = &self->names;
    bool is_own = *names->items[index];
    for (size_t i = 0; is_own && i < index; i++)
        is_own = !text_equal(names->items[i], names->items[index]);
    file_path key = is_own ? path_format("%s", names->items[index]) : path_format("column_%zu", index + 1);
    for (int number = 2; !is_own && find_name(names, key.text) < names->count; number++)
        key = path_format("column_%zu_%d", index + 1, number);
    return key;
}

json_t *table_cells(const table *self) {
    json_t *cells = json_object();
    for (size_t i = 0, size; i < MIN(self->names.count, self->row.ends.count); i++) {
        const char *name = self->names.items[i], *text = csv_row_cell(&self->row, i, &size);
        json_object_set_new(cells, *name && !json_object_get(cells, name) ? name : table_column_key(self, i).text,
                            json_stringn_nocheck(text, size));
    }
    return cells;
}

/* `predict` and `generate` keep a sheet's empty row, so that their answers line up with the sheet. */
static bool keeps_empty_row(const table *self, const char *text) {
    return (self->fields->needs_no_label || self->keeps_empty_rows) && self->row.ends.count == self->names.count &&
           strspn(text, " \r\n") < self->row.used_bytes;
}

size_t table_next(table *self, const char *text, size_t size, bool last, json_t **record, char **fault) {
    if (self->above_bytes) {
        size_t passed = MIN(self->above_bytes, size);
        self->above_bytes -= passed;
        return passed;
    }
    csv_row_status status = csv_row_read(&self->row, &self->dialect, text, size, last);
    if (status == CSV_ROW_PARTIAL)
        return 0;
    if (status == CSV_ROW_BAD_QUOTE)
        *fault = text_format("a quoted cell is not closed, or holds a quote that is not doubled; if quotes are text in "
                             "this file, set %s=false",
                             key_spelling(self->fields, "quoting").text);
    else if (table_row_is_blank(&self->row, 0)
                 ? keeps_empty_row(self, text)
                 : !take_header(self) && !(*fault = find_fault(self, (text_slice){text, self->row.used_bytes})))
        *record = make_record(self);
    self->blank_lines +=
        self->keeps_empty_rows && self->names.count == 1 && !*record && table_row_is_blank(&self->row, 0) && !*fault;
    return self->row.used_bytes;
}

void table_close(table *self) {
    text_list_free(&self->names);
    csv_row_free(&self->row);
}
