/* The rounding of a pass's sizes for a GPU. */
#include "tests/unit/unit.h"

#include "base/random.h"
#include "nn/tape/ragged.h"
#include "tests/unit/nn/passes.h"

enum { MOST_RECORDS = 70, LONGEST = 300 };

static void assert_fillers_are_harmless(const ragged_batch *rows) {
    const ragged_shape *all = &rows->shape;
    const int64_t real_tokens = all->tokens - rows->fillers.tokens;
    assert_int_equal(rows->offsets[all->records - rows->fillers.records], real_tokens);
    assert_int_equal(rows->offsets[all->records], all->tokens);
    for (int64_t record = 0; record < all->records; record++) {
        const int32_t start = rows->offsets[record];
        assert_in_range(rows->offsets[record + 1] - start, 1, all->longest_record);
        for (int32_t token = start; token < rows->offsets[record + 1]; token++)
            assert_int_equal(rows->positions.index[token], token - start);
    }
    for (int64_t token = real_tokens; token < all->tokens; token++)
        assert_true(rows->target_places[token] == -1 && rows->ids.index[token] == 7);
    for (int64_t target = 0; target < all->targets; target++)
        assert_true((rows->target_rows[target] == -1) == (target >= all->targets - rows->fillers.targets));
}

/* Loads records of `least` to `most` tokens, of which a quarter to a half are a prompt, in a capacity that they fill at
 * their longest. Returns the shape. */
static ragged_shape load_rounded(uint64_t seed, int32_t records, int32_t least, int32_t most) {
    static int32_t ids[MOST_RECORDS * LONGEST], labels[MOST_RECORDS * LONGEST];
    int64_t targets = 0;
    int32_t offsets[MOST_RECORDS + 1] = {0}, row_starts[MOST_RECORDS + 1] = {0};
    for (int32_t i = 0; i < records; i++) {
        offsets[i + 1] = offsets[i] + least + (int32_t)(random_bits(seed, (uint64_t)i) % (uint64_t)(most - least + 1));
        row_starts[i + 1] = i + 1;
        const int32_t length = offsets[i + 1] - offsets[i];
        const int32_t prompt = MAX((int32_t)(length * (1 + random_uniform(~seed, (uint64_t)i)) / 4), 1);
        for (int32_t at = 0; at < length; at++)
            ids[offsets[i] + at] = 7, labels[offsets[i] + at] = at < prompt ? -100 : 7;
        targets += length - prompt;
    }
    device *on;
    error err;
    assert_ok(device_open((device_settings){"ref", .threads = 1}, &on, &err), &err);
    ragged_batch rows;
    ragged_init(&rows, on, ragged_with_fillers((ragged_capacity){(int64_t)records * most, .record_tokens = most}));
    const data_batch batch = {offsets[records], records,
                              records,          offsets,
                              row_starts,       .arrays = {{&input_ids_array, ids}, {&labels_array, labels}}};
    assert_int_equal(
        load_records(&causal_lm_objective, &(tape){.device = on, .rows = &rows}, &batch, (batch_place){0}, 0, records),
        records);
    assert_int_equal(rows.shape.tokens - rows.fillers.tokens, offsets[records]);
    assert_int_equal(rows.shape.targets - rows.fillers.targets, targets);
    assert_true(MAX(rows.shape.tokens, rows.shape.targets) <= rows.capacity.tokens);
    assert_fillers_are_harmless(&rows);
    const ragged_shape shape = rows.shape;
    ragged_free(&rows);
    device_free(on);
    return shape;
}

TEST(any_records_get_harmless_fillers) {
    for (uint64_t seed = 0; seed < 600; seed++) {
        const int32_t most = 2 + (int32_t)(random_bits(seed, 100) % (seed % 2 ? LONGEST - 1 : 6));
        load_rounded(seed, 1 + (int32_t)(seed % MOST_RECORDS), seed % 3 ? 2 : most, most);
    }
}

TEST(full_records_of_64_tokens_or_more_always_have_room_to_be_rounded) {
    for (int32_t records = 1; records <= MOST_RECORDS; records++) {
        for (int32_t length = 64; length <= LONGEST; length += 59) {
            const ragged_shape got = load_rounded(0, records, length, length);
            const bool stays = gpu_records_are_dense((int64_t)records * length, records, length);
            assert_true(stays ? got.records == records
                              : got.records == gpu_record_bucket(got.records) &&
                                    got.tokens == gpu_row_bucket(got.tokens));
        }
    }
}

TEST(a_few_shapes_serve_a_thousand_batches_of_chats) {
    ragged_shape shapes[32];
    size_t count = 0;
    for (uint64_t seed = 0; seed < 1000; seed++) {
        const ragged_shape got = load_rounded(seed, 8, 120, 250);
        size_t i = 0;
        while (i < count && memcmp(&shapes[i], &got, sizeof got) != 0)
            i++;
        assert_true(i < COUNT(shapes));
        shapes[i] = got;
        count += i == count;
    }
}

TEST(the_pairs_that_attention_scores_are_counted) {
    const int32_t offsets[] = {0, 1, 6, 20};
    device *on;
    error err;
    assert_ok(device_open((device_settings){"ref", .threads = 1}, &on, &err), &err);
    ragged_batch rows;
    ragged_init(&rows, on, (ragged_capacity){20, .record_tokens = 14});
    ragged_load_outline(&rows, on, offsets, 3, NULL, 0);
    for (int kind = 0; kind < 32; kind++) {
        const attention_layout layout = {.window = kind / 2, .bidirectional = kind % 2};
        int64_t pairs = 0;
        for (int record = 0; record < 3; record++)
            for (int query = offsets[record]; query < offsets[record + 1]; query++)
                for (int key = offsets[record]; key < offsets[record + 1]; key++)
                    pairs +=
                        (layout.bidirectional || key <= query) && (!layout.window || abs(query - key) < layout.window);
        assert_int_equal(ragged_visible_pairs(&rows, &layout), pairs);
    }
    ragged_free(&rows);
    device_free(on);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_pairs_that_attention_scores_are_counted),
        cmocka_unit_test(any_records_get_harmless_fillers),
        cmocka_unit_test(full_records_of_64_tokens_or_more_always_have_room_to_be_rounded),
        cmocka_unit_test(a_few_shapes_serve_a_thousand_batches_of_chats)};
    return cmocka_run_group_tests_name("ragged", tests, NULL, NULL);
}
