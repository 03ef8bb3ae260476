/* One row of CSV or TSV at a time, through libcsv. Lines end with LF alone, as a text_decoder leaves them. */
#pragma once

#include "base/memory.h"

typedef struct {
    char separator;
    bool has_quoting; /* as in RFC 4180; without it a quote is a character like any other */
    bool trims;       /* spaces around a cell are layout */
} csv_dialect;

typedef enum {
    CSV_ROW_CLEAN,
    CSV_ROW_STRAY_QUOTE, /* inside a cell that is not quoted, as in 5" disk; it is kept */
    CSV_ROW_BAD_QUOTE,   /* a quoted cell does not end properly; the row is taken to be one line, and has no cells */
    CSV_ROW_PARTIAL,     /* more text is needed */
} csv_row_status;

/* Ready when zeroed, and reused from row to row. */
typedef struct {
    size_t used_bytes;   /* of the text, with the line end */
    buffer cells;        /* each followed by a NUL */
    VECTOR(size_t) ends; /* of the cells */
} csv_row;

/* Reads the row that `text` starts with. `last` says that no more text follows. A blank line is a row with no cell. */
csv_row_status csv_row_read(csv_row *row, const csv_dialect *dialect, const char *text, size_t size, bool last);
/* `size` may be NULL. */
const char *csv_row_cell(const csv_row *row, size_t index, size_t *size);
void csv_row_free(csv_row *row);
