#include "table_layout.h"

#include <sys/stat.h>

#include "base/decoder.h"
#include "base/pulse.h"
#include "stages/loader/records/key_spelling.h"
#include "stream.h"

enum { MOST_ROWS_ABOVE = 30, MOST_NAME_BYTES = 40, SURVEY_ROW_LIMIT_BYTES = 64 << 20 };

static const char separators[] = ",;\t|";

/* A program that took a byte-order mark for text saves it within the first name's quotes. */
char *table_cell_name(const csv_row *row, size_t index) {
    const char *cell = csv_row_cell(row, index, NULL);
    cell += text_mark_bytes(cell, strlen(cell));
    char *trimmed = text_trimmed(cell, strlen(cell)), *name = text_printable(trimmed, strlen(trimmed), false);
    free(trimmed);
    return name;
}

bool table_row_is_blank(const csv_row *row, size_t from) {
    for (size_t i = from, size; i < row->ends.count; i++)
        if (strspn(csv_row_cell(row, i, &size), " \t\r") < size)
            return false;
    return true;
}

typedef enum { FITS_NOT, FITS_BY_GUESS, FITS_BY_NAME } header_fit;

static header_fit judge_header(const csv_row *row, const field_rules *rules, error *err) {
    json_t *record = json_object();
    for (size_t i = 0; i < row->ends.count; i++) {
        char *name = table_cell_name(row, i);
        if (*name)
            json_object_set_new(record, name, json_string(""));
        free(name);
    }
    record_fields found;
    header_fit fit = !fields_detect(rules, record, &found, err) ? FITS_NOT
                     : found.is_guessed                         ? FITS_BY_GUESS
                                                                : FITS_BY_NAME;
    /* With no label beside it, any line would pass for the header of one column, and under any separator. */
    if (fit == FITS_BY_GUESS && rules->needs_no_label && strpbrk(found.body.items[0].name, " ,;\t|")) {
        error_set(err, ERR_INPUT, "`%.100s` may be no column's name; add a header such as text, or confirm it with %s",
                  found.body.items[0].name, key_spelling(rules, "text_field").text);
        fit = FITS_NOT;
    }
    json_decref(record);
    return fit;
}

bool table_row_names_a_record(const csv_row *row, const field_rules *rules) {
    error why_not;
    return judge_header(row, rules, &why_not) == FITS_BY_NAME;
}

static size_t count_filled(const csv_row *row) {
    size_t filled = 0;
    for (size_t i = 0, size; i < row->ends.count; i++)
        filled += strspn(csv_row_cell(row, i, &size), " \t\r") < size;
    return filled;
}

static csv_dialect header_dialect(const table_source *source, char separator) {
    return (csv_dialect){separator, .has_quoting = source->files->quoting != QUOTING_FALSE, .trims = true};
}

static void read_row(csv_row *row, const csv_dialect *dialect, const buffer *head, size_t at) {
    csv_row_read(row, dialect, head->items + at, head->count - at, true);
}

/* A guess rests on one word, such as `class`. In a file without a header that is a label, and then comes again. */
static bool names_come_again(const table_source *source, const csv_dialect *dialect, const csv_row *header, size_t at) {
    csv_row row = {0};
    bool again = false;
    for (at += header->used_bytes; !again && at < source->head->count; at += row.used_bytes) {
        read_row(&row, dialect, source->head, at);
        size_t same = 0, known = 0;
        for (size_t i = 0; row.ends.count == header->ends.count && i < row.ends.count; i++) {
            char *name = table_cell_name(header, i), *cell = table_cell_name(&row, i);
            same += text_equal(name, cell);
            known += text_equal(name, cell) && fields_know(source->fields, name);
            free(name);
            free(cell);
        }
        again = known && same < row.ends.count;
    }
    csv_row_free(&row);
    return again;
}

typedef struct {
    header_fit fit;
    char separator;
    size_t start;
    size_t cells; /* while none fits, the widest row explains why */
    error why_not;
} header_search;

/* Rows above a header are a title only if they are narrower than it, or if they are few, a blank row sets them off and
 * the header is beyond doubt. Otherwise they are data, which a file without a header would lose. */
static void seek_header(header_search *best, csv_row *row, char separator, const table_source *source) {
    enum { MOST_WIDE_ROWS_ABOVE = 8 };
    const csv_dialect dialect = header_dialect(source, separator);
    size_t widths[MOST_ROWS_ABOVE + 1], rows = 0, set_off = 0;
    for (size_t at = 0; at < source->head->count && rows <= MOST_ROWS_ABOVE; at += row->used_bytes) {
        read_row(row, &dialect, source->head, at);
        if (table_row_is_blank(row, 0)) {
            set_off = rows;
            continue;
        }
        error why_not = {0};
        header_fit fit = judge_header(row, source->fields, &why_not);
        const size_t width = count_filled(row);
        size_t wide_rows = 0;
        for (size_t above = 0; fit && above < rows; above++) {
            wide_rows += widths[above] >= width;
            if (widths[above] >= width &&
                (fit == FITS_BY_GUESS || above >= set_off || wide_rows > MOST_WIDE_ROWS_ABOVE))
                fit = FITS_NOT;
        }
        if (fit == FITS_BY_GUESS && names_come_again(source, &dialect, row, at)) {
            fit = FITS_NOT;
            error_set(&why_not, ERR_INPUT,
                      "a column's name is also one of its labels; add a header such as text,label");
        }
        bool explains = !best->fit && rows == 0 && row->ends.count > best->cells;
        if (fit > best->fit || (fit && fit == best->fit && at < best->start) || explains)
            *best = (header_search){fit, separator, at, row->ends.count, why_not};
        widths[rows++] = width;
    }
}

static header_search seek_any_header(const table_source *source, char first, csv_row *row) {
    header_search best = {0};
    if (source->files->separator)
        first = source->files->separator;
    best.separator = first;
    seek_header(&best, row, first, source);
    for (const char *other = separators; *other && !source->files->separator; other++)
        if (*other != first)
            seek_header(&best, row, *other, source);
    return best;
}

/* A writer that puts a space after each separator does so in the header too. */
static bool pads_cells(csv_row *row, char separator, const buffer *head, size_t at) {
    read_row(row, &(csv_dialect){.separator = separator}, head, at);
    for (size_t i = 1; i < row->ends.count; i++)
        if (*csv_row_cell(row, i, NULL) != ' ')
            return false;
    return row->ends.count > 1;
}

/* ---- Quoting ---- */

typedef struct {
    const csv_dialect *dialect;
    size_t columns;
    csv_row row;
    int64_t line;
    bool has_doubled_quote, has_odd_quote;
    int64_t joining_line; /* where quotes first make one row of lines that each are a whole row; or 0 */
} quote_survey;

/* Counts the lines of the row, and tells whether there are several, each of which has all columns. */
static bool pass_lines(quote_survey *seen, const char *text) {
    size_t whole_lines = 0, other_lines = 0, cells = 1, length = 0;
    for (size_t at = 0; at <= seen->row.used_bytes; at++) {
        if (at < seen->row.used_bytes && text[at] != '\n') {
            cells += text[at] == seen->dialect->separator;
            length++;
            continue;
        }
        seen->line += at < seen->row.used_bytes;
        whole_lines += length && cells == seen->columns;
        other_lines += length && cells != seen->columns;
        cells = 1, length = 0;
    }
    return whole_lines > 1 && !other_lines;
}

static void survey_rows(quote_survey *seen, buffer *text, bool last) {
    csv_row *row = &seen->row;
    size_t at = 0;
    for (; at < text->count; at += row->used_bytes) {
        csv_row_status status = csv_row_read(row, seen->dialect, text->items + at, text->count - at, last);
        if (status == CSV_ROW_PARTIAL)
            break;
        seen->has_odd_quote |= status != CSV_ROW_CLEAN;
        seen->has_doubled_quote |=
            status == CSV_ROW_CLEAN && row->ends.count && memchr(row->cells.items, '"', row->cells.count);
        const int64_t line = seen->line;
        if (pass_lines(seen, text->items + at) && !seen->joining_line)
            seen->joining_line = line;
    }
    buffer_drop_front(text, at);
}

/* A pipe cannot be read twice, so only the rows of its head can tell. */
static bool survey_head(const table_source *source, quote_survey *seen) {
    buffer text = {0};
    buffer_append(&text, source->head->items, source->head->count);
    survey_rows(seen, &text, false);
    free(text.items);
    return true;
}

static bool survey_file(const table_source *source, quote_survey *seen, error *err) {
    byte_stream stream;
    text_decoder decoder = {.encoding = source->files->encoding};
    buffer text = {0};
    char raw[STREAM_READ_BYTES];
    bool ok = stream_open(&stream, source->path, err);
    for (size_t size, wanted = 0; ok && !stream.exhausted;) {
        ok = stream_read(&stream, raw, &size, err) &&
             (text_decode(&decoder, raw, size, stream.exhausted, &text, err) || wrap(err, "%s", source->path));
        if (ok && (text.count >= wanted || stream.exhausted)) {
            survey_rows(seen, &text, stream.exhausted || text.count > SURVEY_ROW_LIMIT_BYTES);
            wanted = 2 * text.count; /* keeps a long row linear */
        }
        pulse();
    }
    stream_close(&stream);
    text_decoder_free(&decoder);
    free(text.items);
    return ok;
}

/* Spreadsheets and pandas quote TSV as they do CSV, while most published data sets do not quote it at all. One row
 * cannot tell which, so the file is read once before: it has quoting if it doubles a quote, or never breaks the rules.
 */
static bool settle_quoting(const table_source *source, csv_dialect *dialect, size_t columns, error *err) {
    quote_survey seen = {dialect, columns, .line = 1};
    struct stat info;
    const bool is_pipe = stat(source->path, &info) == 0 && S_ISFIFO(info.st_mode);
    const bool ok = is_pipe ? survey_head(source, &seen) : survey_file(source, &seen, err);
    csv_row_free(&seen.row);
    dialect->has_quoting = seen.has_doubled_quote || !seen.has_odd_quote;
    if (!ok || !dialect->has_quoting || !seen.joining_line || (columns == 1 && seen.has_doubled_quote))
        return ok;
    return fail(err, ERR_INPUT,
                "%s:%" PRId64 ": quotes join several lines into one row, and each line is also a whole row by itself; "
                "set %s=false if quotes are text in this file, or true if they enclose cells",
                source->path, seen.joining_line, key_spelling(source->fields, "quoting").text);
}

bool table_layout_find(const table_source *source, char separator, table_layout *out, error *err) {
    csv_row row = {0};
    const header_search best = seek_any_header(source, separator, &row);
    *out = (table_layout){header_dialect(source, best.separator), best.fit != FITS_NOT, best.start};
    if (out->has_header)
        out->dialect.trims = pads_cells(&row, best.separator, source->head, best.start);
    csv_row_free(&row);
    if (!best.fit && best.cells) {
        *err = best.why_not;
        return wrap(err, "%s has no header row that fits; with its first row as the header", source->path);
    }
    return !best.fit || best.separator != '\t' || source->files->quoting != QUOTING_AUTO ||
           settle_quoting(source, &out->dialect, best.cells, err);
}

/* A line of short names, all of which are a record's fields, or one of which is and has rows of as many cells below. */
static bool starts_as_table(const table_source *source, char separator, csv_row *row) {
    enum { ROWS_COMPARED = 5 };
    const csv_dialect dialect = header_dialect(source, separator);
    const buffer *head = source->head;
    read_row(row, &dialect, head, 0);
    const size_t columns = row->ends.count;
    size_t known = 0, rows = 0;
    bool fits = columns > 1;
    for (size_t i = 0; fits && i < columns; i++) {
        char *name = table_cell_name(row, i);
        known += fields_know(source->fields, name);
        fits = strlen(name) <= MOST_NAME_BYTES;
        free(name);
    }
    if (!fits || !known || known == columns)
        return fits && known;
    for (size_t at = row->used_bytes; fits && at < head->count && rows < ROWS_COMPARED; at += row->used_bytes) {
        if (csv_row_read(row, &dialect, head->items + at, head->count - at, false) == CSV_ROW_PARTIAL && rows)
            break;
        read_row(row, &dialect, head, at);
        rows += row->ends.count > 0;
        fits = row->ends.count == columns || !row->ends.count;
    }
    return fits && rows;
}

bool table_layout_is_plain_to_see(const table_source *source) {
    csv_row row = {0};
    const char named[] = {source->files->separator, '\0'};
    bool found = false;
    for (const char *each = *named ? named : separators; *each && source->head->count; each++)
        found = found || starts_as_table(source, *each, &row);
    csv_row_free(&row);
    return found;
}

/* A sentence may have a field's name between its commas too, but then it has spaces after them, and several words. */
static bool is_header(const table_source *source, char separator, csv_row *row) {
    const csv_dialect dialect = header_dialect(source, separator);
    const size_t start = strspn(source->head->items, " \r\n");
    const bool is_padded = pads_cells(row, separator, source->head, start);
    read_row(row, &dialect, source->head, start);
    bool fits = true, has_known = false;
    for (size_t i = 0; i < row->ends.count; i++) {
        char *name = table_cell_name(row, i);
        const bool is_known = fields_know(source->fields, name);
        has_known |= is_known;
        fits &= is_known || (strlen(name) <= MOST_NAME_BYTES && !(is_padded && strpbrk(name, " .?!")));
        free(name);
    }
    return fits && has_known && (row->ends.count > 1 || table_row_names_a_record(row, source->fields));
}

bool table_layout_starts_with_header(const table_source *source) {
    csv_row row = {0};
    bool found = false;
    for (const char *each = separators; *each && source->head->count; each++)
        found = found || is_header(source, *each, &row);
    csv_row_free(&row);
    return found;
}
