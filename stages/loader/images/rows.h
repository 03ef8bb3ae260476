/* From a row of a split to its pixels. */
#pragma once

#include "augment.h"
#include "stages/loader/order/order.h"
#include "stages/loader/order/parts.h"

/* All that decides a row's pixels. */
typedef struct {
    const data_part *part;
    int64_t record;
    int augment;
    uint64_t key;
} image_row;

/* The `index`th row of the step at `place`. Its key follows from the seed, the epoch and its place in that, so a row
 * that a mix draws twice looks different each time. */
image_row image_row_at(const split_rows *set, const row_order *order, order_place place, int64_t index, int augment);

static inline int64_t image_bytes(const image_framing *framing) {
    return framing->size * framing->size * 3;
}

/* `room` is scratch, which a thread keeps from row to row. */
bool image_row_render(const image_row *row, const image_framing *framing, buffer *room, uint8_t *out, error *err);
