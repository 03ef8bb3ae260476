/* The one global order of training rows. It depends on the data, the seed and the batch size, never on the layout, and
 * any step's rows follow from a cursor by arithmetic. */
#pragma once

#include "base/json.h"

/* The rows of one task in a mix. */
typedef struct {
    int64_t first_row, rows, weight;
} order_share;

/* Without shares, an epoch is each row once. With them it is as many rows, for which the tasks take turns as evenly as
 * their weights allow; each task goes through its own rows again and again, regardless of the epochs. */
typedef struct {
    int64_t rows, batch, seed;
    bool shuffle, drop_last;
    uint64_t name; /* differs between orders in which a place means another row */
    const order_share *shares;
    int share_count;
    /* A swarm's peers go through the same order from different rows: data rank 0 from the first, 1 from the middle, 2
     * and 3 from the quarters, and so on. */
    int64_t data_rank;
} row_order;

/* The next row to be trained on is the `row`th of `epoch`, which counts from 1. */
typedef struct {
    int64_t epoch, row;
} order_place;

json_t *order_cursor(const row_order *order, order_place place);
/* The start, for a null cursor. False, with the start, for a cursor of another order. */
bool order_read_cursor(const row_order *order, const json_t *cursor, order_place *place);

order_place order_advance(const row_order *order, order_place from, int64_t steps);
/* The steps from a place to the end of `epoch`; negative if that is past. */
int64_t order_steps_through(const row_order *order, order_place from, int64_t epoch);

/* The number of rows of the step that starts at a place. */
int64_t order_step_rows(const row_order *order, order_place place);
/* The `index`th row of that step. */
int64_t order_row(const row_order *order, order_place place, int64_t index);
