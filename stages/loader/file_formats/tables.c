/* CSV and TSV, which differ only in the separator that is tried first. */
#include "file_format.h"
#include "stages/loader/readers/table.h"

static table_source table_source_of(const file_reader *reader) {
    return (table_source){reader->path, reader->fields, reader->files, &reader->next.bytes};
}

static bool claims_table(const file_reader *reader) {
    const table_source source = table_source_of(reader);
    const bool may_be_any = reader->fields->needs_no_response && !strchr(path_name(reader->path), '.'); /* as a pipe */
    return table_layout_is_plain_to_see(&source) || (may_be_any && table_layout_starts_with_header(&source));
}

static bool open_table(file_reader *reader, error *err) {
    const table_source source = table_source_of(reader);
    reader->state = NEW(table);
    return table_open(reader->state, &source, reader->next.format == &tsv_file_format ? '\t' : ',', err);
}

/* The blank lines just above it turn out to be empty cells. */
static void add_row(file_piece *piece, table *rows, file_record record) {
    for (; rows->blank_lines; rows->blank_lines--)
        PUSH(&piece->records, (file_record){record.line - rows->blank_lines,
                                            .fault = text_format("`%s` is empty", rows->names.items[0])});
    PUSH(&piece->records, record);
}

static size_t cut_rows(file_reader *reader) {
    file_piece *next = &reader->next;
    const char *text = next->bytes.items;
    size_t at = 0, used;
    for (int64_t line = next->first_line; at < next->bytes.count;
         line += reader_count_lines(text + at, used), at += used) {
        file_record record = {.line = line};
        used = table_next(reader->state, text + at, next->bytes.count - at, reader->stream.exhausted, &record.value,
                          &record.fault);
        if (!used)
            break;
        record.is_misencoded = record.fault && text_valid_utf8(text + at, used) < used;
        record.cells = record.value && reader->files->keeps_cells ? table_cells(reader->state) : NULL;
        if (record.value || record.fault)
            add_row(next, reader->state, record);
    }
    return at;
}

static void close_table(void *state) {
    table_close(state);
    free(state);
}

const file_format csv_file_format = {"CSV",
                                     ".csv",
                                     .has_fields = true,
                                     .claims_text = claims_table,
                                     .open = open_table,
                                     .cut = cut_rows,
                                     .close = close_table,
                                     .parse = parse_records};

const file_format tsv_file_format = {"TSV",
                                     ".tsv",
                                     .has_fields = true,
                                     .open = open_table,
                                     .cut = cut_rows,
                                     .close = close_table,
                                     .parse = parse_records};
