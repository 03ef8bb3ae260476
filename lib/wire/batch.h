/* A batch on the wire: named arrays in the loader's segment, announced by a message. For language models, all int32:
 *
 *   input_ids [tokens]       the rows' tokens, end to end
 *   labels    [tokens]       unshifted; LABEL_IGNORED where a token is no target
 *   records   [records + 1]  where each record starts among the tokens
 *   rows      [rows + 1]     where each row starts among the records
 *
 * and, optionally, with an index into one of the lists of the fact `data` for each record:
 *
 *   label     [records]      its class, in `classes`; then a record is a row, and no token is a target
 *   tasks     [records]      in `tasks`
 *   files     [records]      in `files`
 *   lines     [records]      no index, but its line in that file; 0 where it has none
 *
 * A batch of images has, in place of the first four, and always with `label`:
 *
 *   pixels    [rows, size, size, 3]  uint8, RGB, not normalised */
#pragma once

#include "wire/port.h"

enum { LABEL_IGNORED = -100, LARGEST_IMAGE_SIZE = 4096 };

/* How many batches a trainer may hold or have asked for. It names the slot that each answer goes to. */
enum { BATCH_SLOTS = 6 };

typedef enum { SPLIT_TRAIN, SPLIT_VALID, SPLIT_TEST, SPLIT_COUNT } data_split;
extern const char *const split_names[SPLIT_COUNT];

typedef struct {
    int64_t token_count, record_count, row_count;
    const int32_t *input_ids, *labels, *records, *rows;
    const int32_t *classes, *tasks, *files, *lines; /* NULL when absent; `classes` is the array `label` */
    const uint8_t *pixels; /* NULL for tokens. With it, an image is a record and a row, and the first four are NULL */
    int64_t image_size;
} token_batch;

/* The `arrays` field for a batch that lies in `own`. */
json_t *token_batch_describe(const token_batch *batch, const segment *own);
/* Finds the arrays of a `batch` message and checks all that indexes memory; rejects the message if anything is off. */
token_batch token_batch_view(const json_t *message, segment *loader, int64_t vocabulary, int64_t longest_row);
/* The same for images, whose size is that of the fact `data`. */
token_batch image_batch_view(const json_t *message, segment *loader, int64_t image_size);
/* Completes that check for whoever looks up a batch's classes, tasks or files: each list that the fact `data` has must
 * have its array, and each index must lie in its list. */
void token_batch_check_indices(const token_batch *batch, const json_t *message, const json_t *data);
