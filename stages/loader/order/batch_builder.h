/* Fills the arrays of a batch, record by record, in memory that the caller brings. wire/batch.h describes them. */
#pragma once

#include "text/tokenizer/token_marks.h"
#include "wire/batch.h"

/* Bounds on any one row. */
typedef struct {
    int64_t longest_row, most_records;
} row_shape;

/* How a record that has a class ends. */
typedef struct {
    token_cut cut;
    int32_t pad_id;
    bool loses_padding; /* at its end */
} classified_ending;

/* Arrays with room for a batch, and how much of them is filled. */
typedef struct {
    int32_t *input_ids, *labels, *records, *rows, *classes, *tasks, *files, *lines;
    int64_t token_count, record_count, row_count;
    classified_ending ending;
    int32_t *token_types; /* NULL unless the model has several */
    float *label_values;  /* [records, class_count] in place of `classes`, or NULL */
    int64_t class_count;
} batch_builder;

int64_t batch_builder_bytes(int64_t rows, row_shape shape);
batch_builder batch_builder_in(void *memory, int64_t rows, row_shape shape);
data_batch batch_builder_view(const batch_builder *batch);

typedef struct {
    int32_t class_id; /* -1 if it has no label */
    int32_t task, file;
    int64_t line;
} record_origin;

/* Makes a record of the `length` ids and labels that have been written at `token_count`. Its first token is no target,
 * nor is any if it has a class; its labels are then the marks of text/tokenizer/token_marks.h. */
void batch_builder_end_record(batch_builder *batch, int64_t length, record_origin origin);
void batch_builder_end_row(batch_builder *batch);
