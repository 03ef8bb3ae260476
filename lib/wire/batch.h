/* A batch: named, typed arrays, which lie in the loader's segment and are announced by a message. A *row* is what the
 * loader counts and deals. It holds one or more *records*, which are runs of tokens that cannot see each other. An
 * image counts as a row of one record of one token.
 *
 * Every batch has the model's input, `input_ids` or `pixels`. An objective names the other arrays that it needs, and
 * may define arrays of its own. */
#pragma once

#include "wire/port.h"

enum { LABEL_IGNORED = -100, LARGEST_IMAGE_SIZE = 4096 };

/* How many batches a trainer may hold or have asked for. It names the slot that each answer goes to. */
enum { BATCH_SLOTS = 6 };

typedef enum { SPLIT_TRAIN, SPLIT_VALID, SPLIT_TEST, SPLIT_COUNT } data_split;
extern const char *const split_names[SPLIT_COUNT];

/* An array's elements, its shape, and the values that it may hold. */
typedef enum {
    ARRAY_IDS,     /* int32 [tokens], in the vocabulary */
    ARRAY_LABELS,  /* the same, or LABEL_IGNORED */
    ARRAY_TYPES,   /* int32 [tokens], below the model's count of token types */
    ARRAY_INDICES, /* int32 [records], from 0 */
    ARRAY_VALUES,  /* float32 [records, classes], finite */
    ARRAY_PIXELS,  /* uint8 [rows, size, size, 3] */
} array_type;

typedef struct {
    const char *name;
    array_type type;
    const char *list; /* the list in the fact `data` that its indices point into; or NULL */
} array_spec;

extern const array_spec input_ids_array; /* the rows' tokens, end to end */
extern const array_spec pixels_array;    /* RGB, not normalised */
extern const array_spec labels_array;    /* each token's label, unshifted */
extern const array_spec label_array;     /* each record's class; a record is then a row */
/* In place of `label`, for several labels a record (1 for each class that it has) or a regression. */
extern const array_spec label_values_array;
/* Which text of a pair each token belongs to. Without it, all are 0. */
extern const array_spec token_types_array;
/* Where each record comes from. A record that has no line has 0. */
extern const array_spec tasks_array, files_array, lines_array;

typedef struct {
    const array_spec *spec;
    const void *data;
} batch_array;

enum { MOST_BATCH_ARRAYS = 10 };

/* It borrows all that it points to. */
typedef struct {
    int64_t token_count, record_count, row_count;
    const int32_t *records; /* [records + 1]: where each starts among the tokens; NULL for images */
    const int32_t *rows;    /* [rows + 1]: where each starts among the records; NULL for images */
    int64_t image_size;
    batch_array arrays[MOST_BATCH_ARRAYS];
    int64_t class_count; /* the width of an ARRAY_VALUES */
} data_batch;

/* Adds or replaces an array; with NULL, the batch no longer has it. */
void batch_set(data_batch *batch, const array_spec *spec, const void *data);
/* These give NULL if the batch has no such array. */
const int32_t *batch_integers(const data_batch *batch, const array_spec *spec);
const float *batch_floats(const data_batch *batch, const array_spec *spec);
const uint8_t *batch_bytes(const data_batch *batch, const array_spec *spec);

/* These two also take the count of records or rows, and then give the end. */
static inline int64_t batch_first_token(const data_batch *batch, int64_t record) {
    return batch->records ? batch->records[record] : record;
}

static inline int64_t batch_first_record(const data_batch *batch, int64_t row) {
    return batch->rows ? batch->rows[row] : row;
}

static inline int64_t batch_record_length(const data_batch *batch, int64_t record) {
    return batch_first_token(batch, record + 1) - batch_first_token(batch, record);
}

/* The `arrays` field for a batch that lies in `own`. */
json_t *batch_describe(const data_batch *batch, const segment *own);

/* What a reader expects of every batch. */
typedef struct {
    const json_t *data; /* the loader's fact */
    int64_t vocabulary, longest_row;
    int64_t image_size;              /* 0 for tokens */
    const array_spec *const *needed; /* besides the input, ending with NULL; or NULL */
    int64_t token_types;             /* the model's; 0 counts as 1 */
} batch_schema;

/* Finds the input of a `batch` message, the needed arrays, any token types, and those that go with the lists of the
 * fact `data`. It checks all that indexes memory, and rejects the message if anything is off. */
data_batch batch_view(const json_t *message, segment *loader, const batch_schema *schema);
