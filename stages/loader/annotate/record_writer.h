/* Writes records out again with new columns after their own, as a table or as JSON. */
#pragma once

#include "stages/loader/records/field_paths.h"

typedef struct {
    char separator;   /* of a table; 0 for JSON */
    bool is_array;    /* of JSON, which otherwise has a record a line */
    bool is_verbatim; /* a table's cells are not kept from being taken for formulas */
    bool has_mark;    /* a table starts with a byte-order mark, without which Excel misreads UTF-8 */
} written_form;

typedef struct {
    written_form form;
    json_t *columns;  /* from the name of each field that a record has to its heading, in order */
    text_list added;  /* the new columns' names */
    int64_t records;  /* so far */
    int64_t formulas; /* cells that got an apostrophe */
    buffer text;      /* for the caller to empty */
} record_writer;

/* Once `form` and `columns` are set. The new columns get the `wanted` names, or others where those are taken. */
void record_writer_begin(record_writer *self, const json_t *wanted);
/* `source` is the record's JSON text, which is kept as it was written, or NULL. `values` has one for each new column,
 * or is null. */
void record_writer_add(record_writer *self, const json_t *record, const char *source, const json_t *values);
void record_writer_end(record_writer *self);
void record_writer_free(record_writer *self);
