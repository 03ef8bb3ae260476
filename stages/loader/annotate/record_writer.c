#include "record_writer.h"

/* In any letter case, since that is how the loader and most databases tell columns apart. */
static bool is_taken(const record_writer *self, const char *name) {
    bool taken = field_named(self->columns, name, strlen(name)).value;
    EACH (earlier, &self->added)
        taken |= text_equal(*earlier, name);
    return taken;
}

/* Beside a `label` the new one is `predicted_label`. If that is taken too, all new columns get one number. */
static bool name_columns(record_writer *self, const json_t *wanted, int attempt) {
    text_list_free(&self->added);
    self->added = (text_list){0};
    size_t index;
    json_t *each;
    json_array_foreach (wanted, index, each) {
        const char *plain = json_string_value(each);
        char *name = attempt > 1 ? text_format("predicted_%s_%d", plain, attempt)
                                 : text_format("%s%s", is_taken(self, plain) ? "predicted_" : "", plain);
        PUSH(&self->added, name);
        if (field_named(self->columns, name, strlen(name)).value)
            return false;
    }
    return true;
}

/* ---- Tables ---- */

static bool is_number(const char *text, size_t size) {
    char *end;
    (void)strtod(text, &end);
    return end == text + size && strspn(text, "0123456789+-.eE") == size;
}

/* A spreadsheet may drop the white space before the sign. A sign alone is text to it, and -5 is a number. */
static bool looks_like_formula(const char *text, size_t size) {
    const size_t blank = strspn(text, " \t\r\n");
    return blank + 1 < size && text[blank] && strchr("=+-@", text[blank]) && !is_number(text + blank, size - blank);
}

/* Any usual separator is put in quotes, since a spreadsheet may cut at another than the table's. */
static void write_text(record_writer *self, const char *text, size_t size) {
    const bool is_formula = !self->form.is_verbatim && looks_like_formula(text, size);
    const bool is_quoted =
        strcspn(text, "\",;\t\r\n") < size || memchr(text, self->form.separator, size) || *text == ' ';
    self->formulas += is_formula;
    buffer_append(&self->text, "\"", is_quoted);
    buffer_append(&self->text, "'", is_formula);
    for (const char *end = text + size, *quote; text < end; text = quote ? quote + 1 : end) {
        quote = memchr(text, '"', (size_t)(end - text));
        buffer_append(&self->text, text, (size_t)((quote ? quote + 1 : end) - text));
        buffer_append(&self->text, "\"", quote != NULL);
    }
    buffer_append(&self->text, "\"", is_quoted);
}

/* With the separator after it. */
static void write_cell(record_writer *self, const json_t *value) {
    if (json_is_string(value)) {
        write_text(self, json_string_value(value), json_string_length(value));
    } else if (value && !json_is_null(value)) {
        buffer spelled = {0};
        json_append(&spelled, value, 0);
        write_text(self, spelled.items, spelled.count);
        free(spelled.items);
    }
    buffer_append(&self->text, &self->form.separator, 1);
}

/* A row of `columns` itself is the header. */
static void write_row(record_writer *self, const json_t *record, const json_t *values) {
    const char *name;
    json_t *heading;
    json_object_foreach (self->columns, name, heading)
        write_cell(self, json_object_get(record, name));
    for (size_t i = 0; i < self->added.count; i++)
        write_cell(self, json_array_get(values, i));
    self->text.items[self->text.count - 1] = '\n';
}

static void write_header(record_writer *self) {
    json_t *names = json_array();
    EACH (name, &self->added)
        json_array_append_new(names, json_text(*name));
    buffer_print(&self->text, "%s", self->form.has_mark ? "\xef\xbb\xbf" : "");
    write_row(self, self->columns, names);
    json_decref(names);
}

/* ---- JSON ---- */

/* No string of valid JSON holds a line end, so each is layout, as is the white space after it. */
static void write_on_one_line(buffer *out, const char *source) {
    while (*(source += strspn(source, " \t\r\n"))) {
        const size_t size = strcspn(source, "\r\n");
        buffer_append(out, source, size);
        source += size;
    }
}

static void write_object(record_writer *self, const json_t *record, const char *source, const json_t *values) {
    buffer *out = &self->text;
    if (self->form.is_array)
        buffer_print(out, "%s\n", self->records ? "," : "");
    if (source)
        write_on_one_line(out, source);
    else
        json_append(out, record, 0);
    out->count = (size_t)((char *)memrchr(out->items, '}', out->count) - out->items);
    for (size_t i = 0; i < self->added.count; i++) {
        json_t *name = json_text(self->added.items[i]);
        buffer_print(out, ",");
        json_append(out, name, 0);
        buffer_print(out, ":");
        json_append(out, json_is_array(values) ? json_array_get(values, i) : json_null(), 0);
        json_decref(name);
    }
    buffer_print(out, "}%s", self->form.is_array ? "" : "\n");
}

void record_writer_begin(record_writer *self, const json_t *wanted) {
    for (int attempt = 1; !name_columns(self, wanted, attempt);)
        attempt++;
    if (self->form.separator)
        write_header(self);
    else if (self->form.is_array)
        buffer_print(&self->text, "[");
}

void record_writer_add(record_writer *self, const json_t *record, const char *source, const json_t *values) {
    if (self->form.separator)
        write_row(self, record, values);
    else
        write_object(self, record, source, values);
    self->records++;
}

void record_writer_end(record_writer *self) {
    if (self->form.is_array)
        buffer_print(&self->text, "\n]\n");
}

void record_writer_free(record_writer *self) {
    json_decref(self->columns);
    text_list_free(&self->added);
    free(self->text.items);
}
