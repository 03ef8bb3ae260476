/* CSV and TSV as people save them: finds the separator, the quoting and the header, and makes each row a record. */
#pragma once

#include "csv_row.h"
#include "fields.h"

typedef struct {
    csv_dialect dialect;
    text_list names;    /* of the columns; empty for one that has none */
    size_t above_bytes; /* what is still to be passed over, up to the header's end */
    csv_row row;
} table;

/* The header is the first row of `head`, the file's start, whose names make a record under the rules. `separator` is
 * tried first. Close the table even if this fails; one that is zeroed may be closed too. */
bool table_open(table *self, const char *path, char separator, const field_rules *rules, const buffer *head,
                error *err);
/* Reads on from the file's start, a row at a time, and returns the bytes that it used; 0 if it needs more. Sets a new
 * `record`, a new `fault`, or neither for a row that holds no data. */
size_t table_next(table *self, const char *text, size_t size, bool last, json_t **record, char **fault);
void table_close(table *self);
