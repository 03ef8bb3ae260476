/* From the lines of loader.source to rows, one at a time: the same rows that order/rows.c cuts from a file of those
 * lines. */
#pragma once

#include "command.h"
#include "stages/loader/order/overlap.h"
#include "stages/loader/readers/parse.h"

#define SOURCE_NAME "source" /* stands for a file's path */

/* How far one run of the command has been used. Blank lines do not count. */
typedef struct {
    int64_t records; /* wholly or partly */
    int64_t tokens;  /* of the last, if only partly; else 0 */
    uint64_t hash;   /* of their lines */
    int64_t bad_records;
} source_place;

typedef struct {
    int64_t length, line;
} row_part;

typedef struct {
    token_list ids, labels;
    VECTOR(row_part) parts;
    int32_t class_id;    /* -1 if it has no label */
    float *label_values; /* by class, or NULL */
    source_place after;
    json_t *notes; /* on the lines that it used or passed over, or NULL: [{line, cause}], with `bad` for a bad record */
} source_row;

void source_row_free(source_row *row);
void source_row_append(const source_row *row, int32_t task, batch_builder *batch);

/* Set the first three fields, and zero the rest. Of `rules`, `pack` may wait for source_rows_peek. */
typedef struct {
    command command;
    parse_rules parsing;
    row_rules rules;
    bool cuts_text;      /* wherever a row ends, rather than starting a new one */
    token_cut cut;       /* of a classifier's record */
    record_set held_out; /* lines that have one of these records are passed over */

    token_encoder *encoder;
    int64_t line, unusable_in_a_row;
    source_place read, wanted; /* `wanted` is ahead while it skips */
    bool differs;              /* from what `wanted` says: the reason for SOURCE_FAILED */
    bool has_targets;          /* some row of this run of the command, or one that was skipped */
    parsed_piece record;       /* the last line read, which may be several rows of one chat */
    size_t used;               /* of its tokens, or passed over */
    json_t *split_marks;       /* of all lines so far, or NULL */
    json_t *ignored_fields;    /* of all lines so far, or NULL */
    field_survey survey;       /* of all lines so far */
    source_row open;
    json_t *notes; /* since the last record that went into a row */
} source_rows;

/* The next row will be the one after `place`. The command runs again unless that lies ahead. */
void source_rows_seek(source_rows *self, source_place place);
/* Whether a held-out file has the record of this line. */
bool source_rows_hold_out(const source_rows *self, const parsed_piece *line);
/* Reads until `record` has tokens that no row has used. */
source_state source_rows_peek(source_rows *self, error *err);
source_state source_rows_next(source_rows *self, source_row *row, error *err);
