/* CSV and TSV as people save them: makes each row below the header a record. */
#pragma once

#include "base/file.h"
#include "table_layout.h"

typedef struct {
    const field_rules *fields;
    csv_dialect dialect;
    text_list names;    /* of the columns; empty for one that has none */
    size_t above_bytes; /* what is still to be passed over, up to the header's end */
    bool is_below_other_header;
    bool has_tight_row; /* an earlier row had a separator with no space after it */
    bool has_open_end;  /* an earlier row was as wide as the header, and its last cell was empty */
    bool keeps_empty_rows;
    int64_t blank_lines; /* that are empty cells of a lone column, if a row follows; for the caller to reset */
    csv_row row;
} table;

/* `separator` is tried first. Close the table even if this fails; one that is zeroed may be closed too. */
bool table_open(table *self, const table_source *source, char separator, error *err);
/* Reads on from the file's start, a row at a time, and returns the bytes that it used; 0 if it needs more. Sets a new
 * `record`, a new `fault`, or neither for a row that holds no data. */
size_t table_next(table *self, const char *text, size_t size, bool last, json_t **record, char **fault);
/* The column's name, or for one that has none of its own a name that no other has, such as column_3. */
file_path table_column_key(const table *self, size_t index);
/* All cells of the last record, as text, by those keys. The record itself leaves out what is only a row's number. */
json_t *table_cells(const table *self);
void table_close(table *self);
