#include "table.h"

#include <strings.h>

#include "base/decoder.h"
#include "stream.h"

enum { MOST_ROWS_ABOVE = 30, SURVEY_ROW_LIMIT_BYTES = 64 << 20 };

static const char separators[] = ",;\t|";

/* Where files were joined, a byte-order mark may start any header. */
static char *cell_name(const csv_row *row, size_t index) {
    const char *cell = csv_row_cell(row, index, NULL);
    cell += text_starts(cell, "\xef\xbb\xbf") ? 3 : 0;
    char *trimmed = text_trimmed(cell, strlen(cell)), *name = text_printable(trimmed, strlen(trimmed), false);
    free(trimmed);
    return name;
}

static bool is_blank(const csv_row *row, size_t from) {
    for (size_t i = from, size; i < row->ends.count; i++)
        if (strspn(csv_row_cell(row, i, &size), " \t\r") < size)
            return false;
    return true;
}

typedef enum { FITS_NOT, FITS_BY_GUESS, FITS_BY_NAME } header_fit;

static header_fit judge_header(const csv_row *row, const field_rules *rules, error *err) {
    json_t *record = json_object();
    for (size_t i = 0; i < row->ends.count; i++) {
        char *name = cell_name(row, i);
        if (*name)
            json_object_set_new(record, name, json_string(""));
        free(name);
    }
    record_fields found;
    header_fit fit = !fields_detect(rules, record, &found, err) ? FITS_NOT
                     : found.is_guessed                         ? FITS_BY_GUESS
                                                                : FITS_BY_NAME;
    json_decref(record);
    return fit;
}

typedef struct {
    header_fit fit;
    char separator;
    size_t start;
    size_t cells; /* while none fits, the widest row explains why */
    error why_not;
} header_search;

static void seek_header(header_search *best, csv_row *row, char separator, const field_rules *rules,
                        const buffer *head) {
    const csv_dialect dialect = {separator, .has_quoting = true, .trims = true};
    for (size_t at = 0, rows = 0; at < head->count && rows <= MOST_ROWS_ABOVE; at += row->used_bytes) {
        csv_row_read(row, &dialect, head->items + at, head->count - at, true);
        if (is_blank(row, 0))
            continue;
        error why_not = {0};
        header_fit fit = judge_header(row, rules, &why_not);
        bool explains = !best->fit && rows == 0 && row->ends.count > best->cells;
        if (fit > best->fit || (fit && fit == best->fit && at < best->start) || explains)
            *best = (header_search){fit, separator, at, row->ends.count, why_not};
        rows++;
    }
}

/* A writer that puts a space after each separator does so in the header too. */
static bool pads_cells(table *self, const char *header, size_t size) {
    const csv_dialect plain = {.separator = self->dialect.separator};
    csv_row_read(&self->row, &plain, header, size, true);
    for (size_t i = 1; i < self->row.ends.count; i++)
        if (*csv_row_cell(&self->row, i, NULL) != ' ')
            return false;
    return self->row.ends.count > 1;
}

static bool read_names(table *self, const char *path, const field_rules *rules, error *err) {
    for (size_t i = 0; i < self->row.ends.count; i++) {
        char *name = cell_name(&self->row, i);
        PUSH(&self->names, name);
        for (size_t earlier = 0; earlier < i; earlier++)
            if (strcasecmp(name, self->names.items[earlier]) == 0 && fields_know(rules, name))
                return fail(err, ERR_INPUT, "%s: columns %zu and %zu are both named `%s`", path, earlier + 1, i + 1,
                            name);
    }
    return true;
}

typedef struct {
    bool has_doubled_quote, has_odd_quote;
} quote_survey;

static void survey_rows(table *self, buffer *text, bool last, quote_survey *seen) {
    size_t at = 0;
    for (; at < text->count; at += self->row.used_bytes) {
        csv_row_status status = csv_row_read(&self->row, &self->dialect, text->items + at, text->count - at, last);
        if (status == CSV_ROW_PARTIAL)
            break;
        seen->has_odd_quote |= status != CSV_ROW_CLEAN;
        seen->has_doubled_quote |= status == CSV_ROW_CLEAN && self->row.ends.count &&
                                   memchr(self->row.cells.items, '"', self->row.cells.count);
    }
    buffer_drop_front(text, at);
}

/* Spreadsheets and pandas quote TSV as they do CSV, while most published data sets do not quote it at all. One row
 * cannot tell which, so the file is read once before: it has quoting if it doubles a quote, or never breaks the rules.
 */
static bool settle_quoting(table *self, const char *path, error *err) {
    byte_stream stream;
    text_decoder decoder = {0};
    buffer text = {0};
    quote_survey seen = {0};
    char raw[STREAM_READ_BYTES];
    bool ok = stream_open(&stream, path, err);
    for (size_t size, wanted = 0; ok && !stream.exhausted && !seen.has_doubled_quote;) {
        ok = stream_read(&stream, raw, &size, err) &&
             (text_decode(&decoder, raw, size, stream.exhausted, &text, err) || wrap(err, "%s", path));
        if (ok && (text.count >= wanted || stream.exhausted)) {
            survey_rows(self, &text, stream.exhausted || text.count > SURVEY_ROW_LIMIT_BYTES, &seen);
            wanted = 2 * text.count; /* keeps a long row linear */
        }
    }
    self->dialect.has_quoting = seen.has_doubled_quote || !seen.has_odd_quote;
    stream_close(&stream);
    text_decoder_free(&decoder);
    free(text.items);
    return ok;
}

bool table_open(table *self, const char *path, char separator, const field_rules *rules, const buffer *head,
                error *err) {
    header_search best = {.separator = separator};
    seek_header(&best, &self->row, separator, rules, head);
    for (const char *other = separators; *other; other++)
        if (*other != separator)
            seek_header(&best, &self->row, *other, rules, head);
    if (!best.fit && best.cells) {
        *err = best.why_not;
        return wrap(err, "%s has no header row that fits; with its first row as the header", path);
    }
    const char *header = head->items + best.start;
    self->dialect = (csv_dialect){best.separator, .has_quoting = true, .trims = true};
    if (!best.fit) /* there is nothing but blank rows */
        return true;
    csv_row_read(&self->row, &self->dialect, header, head->count - best.start, true);
    self->above_bytes = best.start + self->row.used_bytes;
    if (!read_names(self, path, rules, err))
        return false;
    self->dialect.trims = pads_cells(self, header, self->row.used_bytes);
    return best.separator != '\t' || settle_quoting(self, path, err);
}

static bool repeats_header(const table *self) {
    bool same = self->names.count > 1 && self->row.ends.count == self->names.count;
    for (size_t i = 0; same && i < self->names.count; i++) {
        char *name = cell_name(&self->row, i);
        same = text_equal(name, self->names.items[i]);
        free(name);
    }
    return same;
}

/* NULL if the row fits the header. */
static char *find_fault(const table *self) {
    const csv_row *row = &self->row;
    size_t valid = text_valid_utf8(row->cells.items, row->cells.count), named = self->names.count;
    while (named && !*self->names.items[named - 1])
        named--;
    if (valid < row->cells.count)
        return text_format("the byte 0x%02x is not valid UTF-8; save the file as UTF-8",
                           (unsigned char)row->cells.items[valid]);
    if (row->ends.count < named)
        return text_format("the row has %zu of the header's %zu cells", row->ends.count, named);
    if (!is_blank(row, self->names.count))
        return text_format(
            "the row has %zu cells and the header %zu; a text that holds the separator must be in quotes",
            row->ends.count, self->names.count);
    return NULL;
}

/* A cell has no type, so lists of token ids are written as JSON. */
static json_t *cell_value(const char *name, const char *text, size_t size) {
    json_t *list = *text == '[' && fields_hold_ids(name) ? json_loadb(text, size, 0, NULL) : NULL;
    if (list)
        return list;
    return !size && fields_hold_ids(name) ? json_null() : json_stringn_nocheck(text, size);
}

static json_t *make_record(const table *self) {
    json_t *record = json_object();
    for (size_t i = 0, size; i < MIN(self->names.count, self->row.ends.count); i++) {
        const char *name = self->names.items[i], *text = csv_row_cell(&self->row, i, &size);
        if (*name)
            json_object_set_new(record, name, cell_value(name, text, size));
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
        *fault = text_copy("a quoted cell is not closed, or holds a quote that is not doubled");
    else if (!is_blank(&self->row, 0) && !repeats_header(self) && !(*fault = find_fault(self)))
        *record = make_record(self);
    return self->row.used_bytes;
}

void table_close(table *self) {
    text_list_free(&self->names);
    csv_row_free(&self->row);
}
