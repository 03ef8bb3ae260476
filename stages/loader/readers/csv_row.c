#include "csv_row.h"

#include <csv.h>
#include <string.h>

#include "base/decoder.h"

typedef struct {
    csv_row *row;
    bool ended, failed_in_quotes;
} attempt;

static void take_cell(void *text, size_t size, void *context) {
    csv_row *row = ((attempt *)context)->row;
    buffer_append(&row->cells, size ? text : "", size);
    PUSH(&row->ends, row->cells.count);
    buffer_append(&row->cells, "", 1);
}

static void end_row(int terminator, void *context) {
    (void)terminator;
    ((attempt *)context)->ended = true;
}

static int is_space(unsigned char c) {
    return c == ' ';
}

static int is_nothing(unsigned char c) {
    (void)c;
    return false;
}

static int is_newline(unsigned char c) {
    return c == '\n';
}

static size_t line_bytes(const char *text, size_t size) {
    const char *newline = memchr(text, '\n', size);
    return newline ? (size_t)(newline + 1 - text) : size;
}

/* Feeds libcsv line by line, so that it stops where the row does. False if it finds a fault. */
static bool parse(attempt *self, const csv_dialect *dialect, int options, const char *text, size_t size, bool last) {
    enum { NEVER_IN_UTF8 = 0xff };
    csv_row *row = self->row;
    struct csv_parser parser;
    CHECK(csv_init(&parser, (unsigned char)(options | CSV_REPALL_NL | CSV_STRICT_FINI)) == 0);
    csv_set_delim(&parser, (unsigned char)dialect->separator);
    csv_set_quote(&parser, dialect->has_quoting ? '"' : NEVER_IN_UTF8);
    csv_set_space_func(&parser, dialect->trims ? is_space : is_nothing);
    csv_set_term_func(&parser, is_newline);
    row->cells.count = row->ends.count = 0;
    row->used_bytes = text_mark_bytes(text, size); /* where files were joined; it would hide an opening quote */
    bool ok = true;
    while (ok && !self->ended && row->used_bytes < size) {
        size_t length = line_bytes(text + row->used_bytes, size - row->used_bytes);
        csv_set_blk_size(&parser, row->used_bytes + length + 1); /* its own growth, by 128 bytes, is quadratic */
        ok = csv_parse(&parser, text + row->used_bytes, length, take_cell, end_row, self) == length;
        row->used_bytes += length;
    }
    if (csv_error(&parser) == CSV_ENOMEM)
        die("no memory for a table's row of %zu bytes", row->used_bytes);
    self->failed_in_quotes = parser.quoted;
    if (ok && !self->ended && last)
        ok = self->ended = csv_fini(&parser, take_cell, end_row, self) == 0;
    csv_free(&parser);
    return ok;
}

csv_row_status csv_row_read(csv_row *row, const csv_dialect *dialect, const char *text, size_t size, bool last) {
    if (!last && !memchr(text, '\n', size))
        return CSV_ROW_PARTIAL;
    attempt strict = {.row = row}, lenient = {.row = row};
    if (parse(&strict, dialect, CSV_STRICT, text, size, last))
        return strict.ended ? CSV_ROW_CLEAN : CSV_ROW_PARTIAL;
    /* Left to itself on several lines, the lenient parser would swallow the rows up to the next quote. */
    size_t line = line_bytes(text, size);
    if (!strict.failed_in_quotes && parse(&lenient, dialect, 0, text, line, true))
        return CSV_ROW_STRAY_QUOTE;
    row->used_bytes = line;
    row->ends.count = 0;
    return CSV_ROW_BAD_QUOTE;
}

const char *csv_row_cell(const csv_row *row, size_t index, size_t *size) {
    CHECK(index < row->ends.count);
    size_t start = index ? row->ends.items[index - 1] + 1 : 0;
    if (size)
        *size = row->ends.items[index] - start;
    return row->cells.items + start;
}

void csv_row_free(csv_row *row) {
    free(row->cells.items);
    free(row->ends.items);
}
