#include "order.h"

#include "base/hash.h"
#include "base/random.h"

static int64_t steps_left(const row_order *order, int64_t row) {
    return order->drop_last ? (order->rows - row) / order->batch : divide_up(order->rows - row, order->batch);
}

json_t *order_cursor(const row_order *order, order_place place) {
    return json_build("{sI sI ss}", "epoch", place.epoch, "row", place.row, "order", hash_hex(order->name).text);
}

bool order_read_cursor(const row_order *order, const json_t *cursor, order_place *place) {
    order_place read = {json_get_integer(cursor, "epoch", 0), json_get_integer(cursor, "row", -1)};
    bool ours = text_equal(json_get_text(cursor, "order"), hash_hex(order->name).text) && read.epoch >= 1 &&
                read.row >= 0 && read.row < order->rows;
    /* Advancing by nothing moves on from a remainder that a branch's larger batch would drop. */
    *place = ours ? order_advance(order, read, 0) : (order_place){1, 0};
    return ours || !cursor || json_is_null(cursor);
}

order_place order_advance(const row_order *order, order_place from, int64_t steps) {
    if (steps < steps_left(order, from.row))
        return (order_place){from.epoch, from.row + steps * order->batch};
    int64_t beyond = steps - steps_left(order, from.row), each = steps_left(order, 0);
    return (order_place){from.epoch + 1 + beyond / each, beyond % each * order->batch};
}

int64_t order_steps_through(const row_order *order, order_place from, int64_t epoch) {
    if (epoch >= from.epoch)
        return steps_left(order, from.row) + (epoch - from.epoch) * steps_left(order, 0);
    return epoch + 1 == from.epoch && from.row == 0 ? 0 : -1;
}

int64_t order_step_rows(const row_order *order, order_place place) {
    return MIN(order->batch, order->rows - place.row);
}

/* Of `position` draws, a task has had its part of them, rounded up. The draws that are not the first task's are
 * shared among the others in the same way. */
static int64_t mixed_row(const row_order *order, __int128 position) {
    __int128 total = 0;
    for (int i = 0; i < order->share_count; i++)
        total += order->shares[i].weight;
    for (const order_share *share = order->shares;; total -= share->weight, share++) {
        CHECK(total > 0);
        __int128 had = (position * share->weight + total - 1) / total;
        if (had * total >= (position + 1) * share->weight) {
            position -= had;
            continue;
        }
        uint64_t key = random_bits(random_key(order->seed, "mix"), (uint64_t)share->first_row);
        int64_t row = (int64_t)(had % share->rows);
        return share->first_row +
               (order->shuffle ? random_permute(random_bits(key, (uint64_t)(had / share->rows)), row, share->rows)
                               : row);
    }
}

static int64_t data_rank_start(const row_order *order) {
    int64_t start = 0;
    for (int64_t rank = order->data_rank, gap = order->rows / 2; rank; rank /= 2, gap /= 2)
        start += rank % 2 * gap;
    return start;
}

int64_t order_row(const row_order *order, order_place place, int64_t index) {
    const int64_t row = (place.row + index + data_rank_start(order)) % order->rows;
    if (order->share_count)
        return mixed_row(order, (__int128)(place.epoch - 1) * order->rows + row);
    if (!order->shuffle)
        return row;
    return random_permute(random_bits(random_key(order->seed, "order"), (uint64_t)place.epoch), row, order->rows);
}
