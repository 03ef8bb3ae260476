#include "wire/batch.h"

#include <math.h>

#include "base/text.h"
#include "wire/problem.h"

const char *const split_names[SPLIT_COUNT] = {"train", "valid", "test"};

const array_spec input_ids_array = {"input_ids", ARRAY_IDS, NULL};
const array_spec pixels_array = {"pixels", ARRAY_PIXELS, NULL};
const array_spec labels_array = {"labels", ARRAY_LABELS, NULL};
const array_spec label_array = {"label", ARRAY_INDICES, "classes"};
const array_spec label_values_array = {"label_values", ARRAY_VALUES, "classes"};
const array_spec token_types_array = {"token_types", ARRAY_TYPES, NULL};
const array_spec tasks_array = {"tasks", ARRAY_INDICES, "tasks"};
const array_spec files_array = {"files", ARRAY_INDICES, "files"};
const array_spec lines_array = {"lines", ARRAY_INDICES, NULL};

void batch_set(data_batch *batch, const array_spec *spec, const void *data) {
    size_t place = 0;
    while (batch->arrays[place].spec && batch->arrays[place].spec != spec)
        CHECK(++place < MOST_BATCH_ARRAYS);
    batch->arrays[place] = (batch_array){spec, data};
}

static const void *find_array(const data_batch *batch, const array_spec *spec) {
    for (size_t place = 0; place < MOST_BATCH_ARRAYS; place++)
        if (batch->arrays[place].spec == spec)
            return batch->arrays[place].data;
    return NULL;
}

const int32_t *batch_integers(const data_batch *batch, const array_spec *spec) {
    CHECK(spec->type != ARRAY_PIXELS && spec->type != ARRAY_VALUES);
    return find_array(batch, spec);
}

const float *batch_floats(const data_batch *batch, const array_spec *spec) {
    CHECK(spec->type == ARRAY_VALUES);
    return find_array(batch, spec);
}

const uint8_t *batch_bytes(const data_batch *batch, const array_spec *spec) {
    CHECK(spec->type == ARRAY_PIXELS);
    return find_array(batch, spec);
}

/* ---- For the sender ---- */

static json_t *describe_integers(const void *array, int64_t count, const segment *own) {
    return json_build("{ss s[I] sI}", "dtype", "int32", "shape", count, "offset",
                      (int64_t)((const char *)array - own->base));
}

static json_t *describe_array(const data_batch *batch, const batch_array *array, const segment *own) {
    if (array->spec->type == ARRAY_PIXELS)
        return json_build("{ss s[IIIi] sI}", "dtype", "uint8", "shape", batch->row_count, batch->image_size,
                          batch->image_size, 3, "offset", (int64_t)((const char *)array->data - own->base));
    if (array->spec->type == ARRAY_VALUES)
        return json_build("{ss s[II] sI}", "dtype", "float32", "shape", batch->record_count, batch->class_count,
                          "offset", (int64_t)((const char *)array->data - own->base));
    return describe_integers(array->data, array->spec->type == ARRAY_INDICES ? batch->record_count : batch->token_count,
                             own);
}

json_t *batch_describe(const data_batch *batch, const segment *own) {
    json_t *arrays = json_object();
    for (const batch_array *each = batch->arrays; each < batch->arrays + MOST_BATCH_ARRAYS; each++)
        if (each->data)
            json_object_set_new(arrays, each->spec->name, describe_array(batch, each, own));
    if (batch->records) {
        json_object_set_new(arrays, "records", describe_integers(batch->records, batch->record_count + 1, own));
        json_object_set_new(arrays, "rows", describe_integers(batch->rows, batch->row_count + 1, own));
    }
    return arrays;
}

/* ---- For the reader ---- */

typedef struct {
    const json_t *message;
    segment *loader;
    const batch_schema *schema;
    data_batch batch;
} batch_reader;

static const int32_t *view_integers(const batch_reader *reader, const char *name, int64_t *count) {
    const char *dtype;
    int64_t offset;
    message_take(reader->message, "{s{s{ss s[I!] sI}}}", "arrays", name, "dtype", &dtype, "shape", count, "offset",
                 &offset);
    const int32_t *array = NULL;
    if (text_equal(dtype, "int32") && offset % 4 == 0 && *count >= 0 && *count <= INT32_MAX)
        array = segment_view(reader->loader, offset, *count * 4);
    if (!array)
        message_reject(reader->message, "%s must be aligned int32 inside the segment", name);
    return array;
}

/* Where each of `*count` things starts, and then `end`. */
static const int32_t *view_offsets(const batch_reader *reader, const char *name, int64_t end, int64_t *count) {
    const int32_t *offsets = view_integers(reader, name, count);
    bool ok = --*count >= 0 && offsets[0] == 0 && offsets[*count] == end;
    for (int64_t i = 0; ok && i < *count; i++)
        ok = offsets[i] < offsets[i + 1];
    if (!ok)
        message_reject(reader->message, "%s must rise from 0 to %" PRId64, name, end);
    return offsets;
}

static const int32_t *view_ids(const batch_reader *reader, const array_spec *spec) {
    const int64_t vocabulary = reader->schema->vocabulary;
    int64_t count;
    const int32_t *ids = view_integers(reader, spec->name, &count);
    if (count != reader->batch.token_count)
        message_reject(reader->message, "%s and input_ids differ in length", spec->name);
    for (int64_t i = 0; i < count; i++)
        if ((ids[i] < 0 || ids[i] >= vocabulary) && !(spec->type == ARRAY_LABELS && ids[i] == LABEL_IGNORED))
            message_reject(reader->message, "%s holds an id outside the vocabulary of %" PRId64, spec->name,
                           vocabulary);
    return ids;
}

static const int32_t *view_indices(const batch_reader *reader, const array_spec *spec) {
    const size_t listed = spec->list ? json_array_size(json_object_get(reader->schema->data, spec->list)) : SIZE_MAX;
    int64_t count;
    const int32_t *indices = view_integers(reader, spec->name, &count);
    bool ok = count == reader->batch.record_count;
    for (int64_t i = 0; ok && i < count; i++)
        ok = indices[i] >= 0;
    if (!ok)
        message_reject(reader->message, "%s must have one entry for each record, and none below 0", spec->name);
    for (int64_t i = 0; i < count; i++)
        if ((size_t)indices[i] >= listed)
            message_reject(reader->message, "%s must give each record one of the %zu that the fact `data` lists",
                           spec->name, listed);
    return indices;
}

static const int32_t *view_types(const batch_reader *reader, const array_spec *spec) {
    const int64_t known = MAX(reader->schema->token_types, 1);
    int64_t count;
    const int32_t *types = view_integers(reader, spec->name, &count);
    bool ok = count == reader->batch.token_count;
    for (int64_t i = 0; ok && i < count; i++)
        ok = types[i] >= 0 && types[i] < known;
    if (!ok)
        message_reject(reader->message, "%s must give each token one of the model's %" PRId64 " types", spec->name,
                       known);
    return types;
}

static const float *view_values(batch_reader *reader, const array_spec *spec) {
    const int64_t listed = (int64_t)json_array_size(json_object_get(reader->schema->data, spec->list));
    const char *dtype;
    int64_t records, width, offset;
    message_take(reader->message, "{s{s{ss s[II!] sI}}}", "arrays", spec->name, "dtype", &dtype, "shape", &records,
                 &width, "offset", &offset);
    if (records != reader->batch.record_count || width != listed)
        message_reject(reader->message, "%s must have the shape [records, %" PRId64 "]", spec->name, listed);
    const float *values = NULL;
    if (text_equal(dtype, "float32") && offset % 4 == 0)
        values = segment_view(reader->loader, offset, records * width * 4);
    if (!values)
        message_reject(reader->message, "%s must be aligned float32 inside the segment", spec->name);
    for (int64_t i = 0; i < records * width; i++)
        if (!isfinite(values[i]))
            message_reject(reader->message, "%s holds a number that is not finite", spec->name);
    reader->batch.class_count = width;
    return values;
}

static void view_array(batch_reader *reader, const array_spec *spec) {
    CHECK(spec->type != ARRAY_PIXELS);
    if (find_array(&reader->batch, spec))
        return;
    if (spec->type == ARRAY_VALUES)
        batch_set(&reader->batch, spec, view_values(reader, spec));
    else
        batch_set(&reader->batch, spec,
                  spec->type == ARRAY_INDICES ? view_indices(reader, spec)
                  : spec->type == ARRAY_TYPES ? view_types(reader, spec)
                                              : view_ids(reader, spec));
}

static bool is_announced(const batch_reader *reader, const array_spec *spec) {
    return json_object_get(json_object_get(reader->message, "arrays"), spec->name);
}

static void view_tokens(batch_reader *reader) {
    data_batch *batch = &reader->batch;
    const int64_t longest = reader->schema->longest_row;
    view_integers(reader, input_ids_array.name, &batch->token_count);
    batch->records = view_offsets(reader, "records", batch->token_count, &batch->record_count);
    batch->rows = view_offsets(reader, "rows", batch->record_count, &batch->row_count);
    for (int64_t row = 0; row < batch->row_count; row++)
        if (batch->records[batch->rows[row + 1]] - batch->records[batch->rows[row]] > longest)
            message_reject(reader->message, "a row is longer than the announced %" PRId64 " tokens", longest);
    view_array(reader, &input_ids_array);
    if (is_announced(reader, &token_types_array))
        view_array(reader, &token_types_array);
}

static void view_images(batch_reader *reader) {
    const int64_t size = reader->schema->image_size;
    const char *dtype;
    int64_t count, height, width, channels, offset;
    message_take(reader->message, "{s{s{ss s[IIII!] sI}}}", "arrays", pixels_array.name, "dtype", &dtype, "shape",
                 &count, &height, &width, &channels, "offset", &offset);
    if (height != size || width != size || channels != 3 || size < 1 || size > LARGEST_IMAGE_SIZE)
        message_reject(reader->message, "pixels must have the announced shape [rows, %" PRId64 ", %" PRId64 ", 3]",
                       size, size);
    const uint8_t *pixels = NULL;
    if (text_equal(dtype, "uint8") && count >= 0 && count <= INT32_MAX)
        pixels = segment_view(reader->loader, offset, count * height * width * channels);
    if (!pixels)
        message_reject(reader->message, "pixels must be uint8 inside the segment");
    reader->batch = (data_batch){count, count, count, .image_size = size, .arrays = {{&pixels_array, pixels}}};
}

/* An array must be there if the fact `data` has its list, and without that list it can hold no valid index. */
static void view_listed_arrays(batch_reader *reader) {
    const head_problem problem = head_problem_of_name(json_get_text(reader->schema->data, "problem"));
    const array_spec *label = head_problem_has_values(problem) ? &label_values_array : &label_array;
    const array_spec *const specs[] = {label, &tasks_array, &files_array, &lines_array};
    const data_batch *batch = &reader->batch;
    for (size_t i = 0; i < COUNT(specs); i++)
        if (is_announced(reader, specs[i]) ||
            (specs[i]->list && json_array_size(json_object_get(reader->schema->data, specs[i]->list))))
            view_array(reader, specs[i]);
    if (find_array(batch, label) && batch->record_count != batch->row_count)
        message_reject(reader->message, "with a label, each row must be one record");
    if (!find_array(batch, &files_array) != !find_array(batch, &lines_array))
        message_reject(reader->message, "files and lines must come together");
}

data_batch batch_view(const json_t *message, segment *loader, const batch_schema *schema) {
    batch_reader reader = {message, loader, .schema = schema};
    if (schema->image_size)
        view_images(&reader);
    else
        view_tokens(&reader);
    for (const array_spec *const *spec = schema->needed; spec && *spec; spec++)
        view_array(&reader, *spec);
    view_listed_arrays(&reader);
    return reader.batch;
}
