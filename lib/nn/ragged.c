#include "nn/ragged.h"

#include <string.h>

/* The arrays lie in one block, on the host and on the device, so that one copy moves them all. */
enum { IDS, POSITIONS, OFFSETS, TARGET_ROWS, TARGET_LABELS, ARRAYS };

static int32_t *array_in(const ragged_batch *rows, int32_t *block, int which) {
    return block + which * (rows->token_capacity + 1);
}

static int64_t block_bytes(const ragged_batch *rows) {
    return ARRAYS * (rows->token_capacity + 1) * (int64_t)sizeof(int32_t);
}

void ragged_init(ragged_batch *rows, device *on, int64_t token_capacity, int64_t record_capacity) {
    *rows = (ragged_batch){.token_capacity = token_capacity, .record_capacity = record_capacity};
    rows->staging = NEW_ARRAY(int32_t, ARRAYS * (token_capacity + 1));
    rows->ids = device_take(on, block_bytes(rows));
    rows->positions = array_in(rows, rows->ids, POSITIONS);
    rows->offsets = array_in(rows, rows->ids, OFFSETS);
    rows->target_rows = array_in(rows, rows->ids, TARGET_ROWS);
    rows->target_labels = array_in(rows, rows->ids, TARGET_LABELS);
    rows->loss = device_take(on, sizeof(double));
    device_zero(on, rows->loss, sizeof(double));
}

void ragged_free(ragged_batch *rows) {
    free(rows->staging);
}

static void stage_records(ragged_batch *rows, const int32_t *ids, const int32_t *offsets, int64_t records) {
    rows->tokens = offsets[records] - offsets[0];
    rows->records = records;
    rows->targets = rows->longest_record = 0;
    CHECK(rows->tokens <= rows->token_capacity && records <= rows->tokens);
    memcpy(rows->staging, ids + offsets[0], (size_t)rows->tokens * sizeof *ids);
    int32_t *positions = array_in(rows, rows->staging, POSITIONS), *starts = array_in(rows, rows->staging, OFFSETS);
    for (int64_t record = 0; record < records; record++) {
        int32_t length = offsets[record + 1] - offsets[record];
        starts[record + 1] = starts[record] + length;
        rows->longest_record = MAX(rows->longest_record, length);
        for (int32_t position = 0; position < length; position++)
            *positions++ = position;
    }
    CHECK(rows->longest_record <= rows->record_capacity);
}

static void stage_target(ragged_batch *rows, int32_t token, int32_t label) {
    array_in(rows, rows->staging, TARGET_ROWS)[rows->targets] = token;
    array_in(rows, rows->staging, TARGET_LABELS)[rows->targets++] = label;
}

void ragged_load(ragged_batch *rows, device *on, const int32_t *ids, const int32_t *labels, const int32_t *offsets,
                 int64_t records) {
    stage_records(rows, ids, offsets, records);
    for (int64_t record = 0; record < records; record++)
        for (int32_t at = offsets[record] + 1; at < offsets[record + 1]; at++)
            if (labels[at] >= 0)
                stage_target(rows, at - 1 - offsets[0], labels[at]);
    device_write(on, rows->ids, rows->staging, block_bytes(rows));
}

void ragged_load_prompt(ragged_batch *rows, device *on, const int32_t *ids, int64_t count) {
    stage_records(rows, ids, (const int32_t[]){0, (int32_t)count}, 1);
    stage_target(rows, (int32_t)count - 1, 0);
    device_write(on, rows->ids, rows->staging, block_bytes(rows));
}

int64_t ragged_visible_pairs(const ragged_batch *rows, int64_t window) {
    const int32_t *starts = array_in(rows, rows->staging, OFFSETS);
    int64_t pairs = 0;
    for (int64_t record = 0; record < rows->records; record++) {
        int64_t length = starts[record + 1] - starts[record], ramp = window ? MIN(window, length) : length;
        pairs += ramp * (ramp + 1) / 2 + (length - ramp) * ramp;
    }
    return pairs;
}
