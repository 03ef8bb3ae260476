#include "table.h"

#include <strings.h>

#include "base/file.h"
#include "json_records.h"

static bool read_names(table *self, const table_source *source, error *err) {
    for (size_t i = 0; i < self->row.ends.count; i++) {
        char *name = table_cell_name(&self->row, i);
        PUSH(&self->names, name);
        for (size_t earlier = 0; earlier < i; earlier++)
            if (strcasecmp(name, self->names.items[earlier]) == 0 && fields_know(source->fields, name))
                return fail(err, ERR_INPUT, "%s: columns %zu and %zu are both named `%s`", source->path, earlier + 1,
                            i + 1, name);
    }
    return true;
}

bool table_open(table *self, const table_source *source, char separator, error *err) {
    table_layout layout;
    if (!table_layout_find(source, separator, &layout, err))
        return false;
    self->dialect = layout.dialect;
    self->fields = source->fields;
    if (!layout.has_header)
        return true;
    layout.dialect.trims = true;
    csv_row_read(&self->row, &layout.dialect, source->head->items + layout.header_start,
                 source->head->count - layout.header_start, true);
    self->above_bytes = layout.header_start + self->row.used_bytes;
    return read_names(self, source, err);
}

static bool repeats_header(const table *self) {
    bool same = self->names.count > 1 && self->row.ends.count == self->names.count;
    for (size_t i = 0; same && i < self->names.count; i++) {
        char *name = table_cell_name(&self->row, i);
        same = text_equal(name, self->names.items[i]);
        free(name);
    }
    return same;
}

/* What pandas makes of a list of turns when it writes a table. */
static bool holds_python_turns(const char *cell, size_t size) {
    return *cell == '[' && json_is_python_literal(cell, size) &&
           ((strstr(cell, "'role': '") && strstr(cell, "'content': ")) ||
            (strstr(cell, "'from': '") && strstr(cell, "'value': ")));
}

/* NULL if the row fits the header. */
static char *find_fault(const table *self) {
    const csv_row *row = &self->row;
    size_t valid = text_valid_utf8(row->cells.items, row->cells.count), named = self->names.count;
    while (named && !*self->names.items[named - 1])
        named--;
    if (valid < row->cells.count)
        return text_format("the byte 0x%02x is not valid UTF-8; " ENCODING_ADVICE,
                           (unsigned char)row->cells.items[valid]);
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
    return NULL;
}

/* A cell has no type, so lists of token ids are written as JSON. */
static json_t *cell_value(const char *name, const char *text, size_t size) {
    json_t *list = *text == '[' && fields_hold_ids(name) ? json_loadb(text, size, 0, NULL) : NULL;
    if (list)
        return list;
    return !size && fields_hold_ids(name) ? json_null() : json_stringn_nocheck(text, size);
}

/* A column without a name of its own is called by its number, unless it is the row numbers that pandas and R write. */
static json_t *make_record(const table *self) {
    json_t *record = json_object();
    for (size_t i = 0, size; i < MIN(self->names.count, self->row.ends.count); i++) {
        const char *name = self->names.items[i], *text = csv_row_cell(&self->row, i, &size);
        if (*name && !json_object_get(record, name))
            json_object_set_new(record, name, cell_value(name, text, size));
        else if (strspn(text, " 0123456789") < size)
            json_object_set_new(record, path_format("column_%zu", i + 1).text, json_stringn_nocheck(text, size));
    }
    return record;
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
        *fault = text_copy("a quoted cell is not closed, or holds a quote that is not doubled; if quotes are text in "
                           "this file, set loader.quoting=false");
    else if (!table_row_is_blank(&self->row, 0) && !repeats_header(self) && !(*fault = find_fault(self)))
        *record = make_record(self);
    return self->row.used_bytes;
}

void table_close(table *self) {
    text_list_free(&self->names);
    csv_row_free(&self->row);
}
