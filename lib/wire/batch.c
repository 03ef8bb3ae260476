#include "wire/batch.h"

#include "base/text.h"

const char *const split_names[SPLIT_COUNT] = {"train", "valid", "test"};

static json_t *describe_array(const int32_t *array, int64_t count, const segment *own) {
    return json_build("{ss s[I] sI}", "dtype", "int32", "shape", count, "offset",
                      (int64_t)((const char *)array - own->base));
}

static json_t *describe_tokens(const token_batch *batch, const segment *own) {
    return json_build("{so so so so}", "input_ids", describe_array(batch->input_ids, batch->token_count, own), "labels",
                      describe_array(batch->labels, batch->token_count, own), "records",
                      describe_array(batch->records, batch->record_count + 1, own), "rows",
                      describe_array(batch->rows, batch->row_count + 1, own));
}

static json_t *describe_pixels(const token_batch *batch, const segment *own) {
    return json_build("{s{ss s[IIIi] sI}}", "pixels", "dtype", "uint8", "shape", batch->row_count, batch->image_size,
                      batch->image_size, 3, "offset", (int64_t)((const char *)batch->pixels - own->base));
}

json_t *token_batch_describe(const token_batch *batch, const segment *own) {
    json_t *arrays = batch->pixels ? describe_pixels(batch, own) : describe_tokens(batch, own);
    const char *const names[] = {"label", "tasks", "files", "lines"};
    const int32_t *const optional[] = {batch->classes, batch->tasks, batch->files, batch->lines};
    for (size_t i = 0; i < COUNT(names); i++)
        if (optional[i])
            json_object_set_new(arrays, names[i], describe_array(optional[i], batch->record_count, own));
    return arrays;
}

static const int32_t *view_array(const json_t *message, segment *loader, const char *name, int64_t *count) {
    const char *dtype;
    int64_t offset;
    message_take(message, "{s{s{ss s[I!] sI}}}", "arrays", name, "dtype", &dtype, "shape", count, "offset", &offset);
    const int32_t *array = NULL;
    if (text_equal(dtype, "int32") && offset % 4 == 0 && *count >= 0 && *count <= INT32_MAX)
        array = segment_view(loader, offset, *count * 4);
    if (!array)
        message_reject(message, "%s must be aligned int32 inside the segment", name);
    return array;
}

static void check_offsets(const json_t *message, const char *name, const int32_t *offsets, int64_t count, int64_t end) {
    bool ok = count >= 0 && offsets[0] == 0 && offsets[count] == end;
    for (int64_t i = 0; ok && i < count; i++)
        ok = offsets[i] < offsets[i + 1];
    if (!ok)
        message_reject(message, "%s must rise from 0 to %" PRId64, name, end);
}

static const int32_t *view_optional(const json_t *message, segment *loader, const char *name, int64_t records) {
    if (!json_object_get(json_object_get(message, "arrays"), name))
        return NULL;
    int64_t count;
    const int32_t *array = view_array(message, loader, name, &count);
    bool ok = count == records;
    for (int64_t i = 0; ok && i < count; i++)
        ok = array[i] >= 0;
    if (!ok)
        message_reject(message, "%s must have one entry for each record, and none below 0", name);
    return array;
}

static void view_record_arrays(const json_t *message, segment *loader, token_batch *batch) {
    batch->classes = view_optional(message, loader, "label", batch->record_count);
    batch->tasks = view_optional(message, loader, "tasks", batch->record_count);
    batch->files = view_optional(message, loader, "files", batch->record_count);
    batch->lines = view_optional(message, loader, "lines", batch->record_count);
    if (batch->classes && batch->record_count != batch->row_count)
        message_reject(message, "with a label, each row must be one record");
    if (!batch->files != !batch->lines)
        message_reject(message, "files and lines must come together");
}

token_batch token_batch_view(const json_t *message, segment *loader, int64_t vocabulary, int64_t longest_row) {
    token_batch batch = {0};
    int64_t label_count;
    batch.input_ids = view_array(message, loader, "input_ids", &batch.token_count);
    batch.labels = view_array(message, loader, "labels", &label_count);
    batch.records = view_array(message, loader, "records", &batch.record_count);
    batch.rows = view_array(message, loader, "rows", &batch.row_count);
    check_offsets(message, "records", batch.records, --batch.record_count, batch.token_count);
    check_offsets(message, "rows", batch.rows, --batch.row_count, batch.record_count);
    if (label_count != batch.token_count)
        message_reject(message, "labels and input_ids differ in length");
    for (int64_t row = 0; row < batch.row_count; row++)
        if (batch.records[batch.rows[row + 1]] - batch.records[batch.rows[row]] > longest_row)
            message_reject(message, "a row is longer than the announced %" PRId64 " tokens", longest_row);
    for (int64_t i = 0; i < batch.token_count; i++) {
        int32_t id = batch.input_ids[i], label = batch.labels[i];
        if (id < 0 || id >= vocabulary || (label != LABEL_IGNORED && (label < 0 || label >= vocabulary)))
            message_reject(message, "input_ids or labels hold an id outside the vocabulary of %" PRId64, vocabulary);
    }
    view_record_arrays(message, loader, &batch);
    return batch;
}

token_batch image_batch_view(const json_t *message, segment *loader, int64_t image_size) {
    token_batch batch = {.image_size = image_size};
    const char *dtype;
    int64_t height, width, channels, offset;
    message_take(message, "{s{s{ss s[IIII!] sI}}}", "arrays", "pixels", "dtype", &dtype, "shape", &batch.row_count,
                 &height, &width, &channels, "offset", &offset);
    if (height != image_size || width != image_size || channels != 3 || image_size < 1 ||
        image_size > LARGEST_IMAGE_SIZE)
        message_reject(message, "pixels must have the announced shape [rows, %" PRId64 ", %" PRId64 ", 3]", image_size,
                       image_size);
    if (text_equal(dtype, "uint8") && batch.row_count >= 0 && batch.row_count <= INT32_MAX)
        batch.pixels = segment_view(loader, offset, batch.row_count * height * width * channels);
    if (!batch.pixels)
        message_reject(message, "pixels must be uint8 inside the segment");
    batch.record_count = batch.row_count;
    view_record_arrays(message, loader, &batch);
    if (!batch.classes)
        message_reject(message, "images must have a label");
    return batch;
}

static void check_indices(const json_t *message, const char *name, const int32_t *indices, int64_t count,
                          const json_t *list) {
    bool ok = indices || !json_array_size(list);
    for (int64_t i = 0; ok && indices && i < count; i++)
        ok = (size_t)indices[i] < json_array_size(list);
    if (!ok)
        message_reject(message, "%s must give each record one of the %zu that the fact `data` lists", name,
                       json_array_size(list));
}

void token_batch_check_indices(const token_batch *batch, const json_t *message, const json_t *data) {
    check_indices(message, "label", batch->classes, batch->record_count, json_object_get(data, "classes"));
    check_indices(message, "tasks", batch->tasks, batch->record_count, json_object_get(data, "tasks"));
    check_indices(message, "files", batch->files, batch->record_count, json_object_get(data, "files"));
}
