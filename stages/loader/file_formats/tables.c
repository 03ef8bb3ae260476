/* CSV and TSV, which differ only in the separator that is tried first. */
#include "file_format.h"
#include "stages/loader/readers/table.h"

static table_source table_source_of(const file_reader *reader) {
    return (table_source){reader->path, reader->fields, reader->files, &reader->next.bytes};
}

static bool claims_table(const file_reader *reader) {
    const table_source source = table_source_of(reader);
    return table_layout_is_plain_to_see(&source);
}

static bool open_table(file_reader *reader, error *err) {
    const table_source source = table_source_of(reader);
    reader->state = NEW(table);
    return table_open(reader->state, &source, reader->next.format == &tsv_file_format ? '\t' : ',', err);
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
            PUSH(&next->records, record);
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
