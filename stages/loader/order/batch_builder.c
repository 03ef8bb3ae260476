#include "batch_builder.h"

#include "text/tokenizer/token_marks.h"

int64_t batch_builder_bytes(int64_t rows, row_shape shape) {
    return (rows * (2 * shape.longest_row + 5 * shape.most_records + 1) + 2) * (int64_t)sizeof(int32_t);
}

static int32_t *take_array(int32_t **free_space, int64_t count) {
    *free_space += count;
    return *free_space - count;
}

batch_builder batch_builder_in(void *memory, int64_t rows, row_shape shape) {
    int32_t *at = memory;
    int64_t records = rows * shape.most_records;
    batch_builder batch = {0};
    batch.input_ids = take_array(&at, rows * shape.longest_row);
    batch.labels = take_array(&at, rows * shape.longest_row);
    batch.records = take_array(&at, records + 1);
    batch.rows = take_array(&at, rows + 1);
    batch.classes = take_array(&at, records);
    batch.tasks = take_array(&at, records);
    batch.files = take_array(&at, records);
    batch.lines = take_array(&at, records);
    batch.records[0] = batch.rows[0] = 0;
    return batch;
}

data_batch batch_builder_view(const batch_builder *batch) {
    return (data_batch){batch->token_count,
                        batch->record_count,
                        batch->row_count,
                        batch->records,
                        batch->rows,
                        .arrays = {{&input_ids_array, batch->input_ids},
                                   {&labels_array, batch->labels},
                                   {&token_types_array, batch->token_types},
                                   {&label_array, batch->label_values ? NULL : batch->classes},
                                   {&label_values_array, batch->label_values},
                                   {&tasks_array, batch->tasks},
                                   {&files_array, batch->files},
                                   {&lines_array, batch->lines}},
                        .class_count = batch->class_count};
}

void batch_builder_end_record(batch_builder *batch, int64_t length, record_origin origin) {
    const int64_t record = batch->record_count++;
    while (batch->ending.loses_padding && length > 1 &&
           batch->input_ids[batch->token_count + length - 1] == batch->ending.pad_id)
        length--;
    for (int64_t i = batch->token_count; batch->token_types && i < batch->token_count + length; i++)
        batch->token_types[i] = token_marked_type(batch->input_ids[i], batch->labels[i]);
    for (int64_t i = 0; i < (origin.class_id >= 0 ? length : 1); i++)
        batch->labels[batch->token_count + i] = LABEL_IGNORED;
    batch->classes[record] = origin.class_id;
    batch->tasks[record] = origin.task;
    batch->files[record] = origin.file;
    batch->lines[record] = origin.line <= INT32_MAX ? (int32_t)origin.line : 0;
    batch->token_count += length;
    batch->records[record + 1] = (int32_t)batch->token_count;
}

void batch_builder_end_row(batch_builder *batch) {
    batch->rows[++batch->row_count] = (int32_t)batch->record_count;
}
