/* Finds how a CSV or TSV file is laid out: its separator, its quoting, and which row is the header. */
#pragma once

#include "csv_row.h"
#include "file_rules.h"
#include "stages/loader/records/fields.h"

typedef struct {
    const char *path;
    const field_rules *fields;
    const file_rules *files;
    const buffer *head; /* the file's start */
} table_source;

typedef struct {
    csv_dialect dialect;
    bool has_header; /* it lacks one if there is nothing but blank rows */
    size_t header_start;
} table_layout;

/* The header is the first row whose names make a record under the rules, and `separator` is tried first. What could be
 * read in two ways is an error that names the key which settles it. */
bool table_layout_find(const table_source *source, char separator, table_layout *out, error *err);
/* Whether a text whose name says nothing starts as a table of records does. */
bool table_layout_is_plain_to_see(const table_source *source);
/* The same by its first line that is not blank, for a reader that cannot wait for more. */
bool table_layout_starts_with_header(const table_source *source);

/* A header's cell, trimmed and printable, for the caller to free. */
char *table_cell_name(const csv_row *row, size_t index);
/* Whether the row, as a header, would give records by their fields' names and not by a guess. */
bool table_row_names_a_record(const csv_row *row, const field_rules *rules);
/* Whether the cells from `from` on hold only spaces. */
bool table_row_is_blank(const csv_row *row, size_t from);
