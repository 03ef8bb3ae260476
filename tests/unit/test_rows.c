/* Seeded properties of the loader's order, its token cache and its rows. */
#include "unit.h"

#include "base/random.h"
#include "stages/loader/cache/token_cache.h"
#include "stages/loader/order/order.h"
#include "stages/loader/order/rows.h"

enum { MOST_ROWS = 200, MOST_TOKENS = 20000, MOST_SEQ_LEN = 40 };

static int64_t draw(uint64_t *key, int64_t count) {
    *key = random_bits(*key, 0);
    return (int64_t)(*key % (uint64_t)count);
}

static row_order random_order(uint64_t key) {
    row_order order = {.rows = 1 + draw(&key, MOST_ROWS), .name = 7};
    order.seed = draw(&key, 1000);
    order.shuffle = draw(&key, 4) > 0;
    order.drop_last = draw(&key, 2);
    order.batch = 1 + draw(&key, order.drop_last ? order.rows : 40);
    return order;
}

static void assert_same_place(order_place a, order_place b) {
    assert_int_equal(a.epoch, b.epoch);
    assert_int_equal(a.row, b.row);
}

TEST(each_epoch_is_a_permutation) {
    for (uint64_t seed = 0; seed < 300; seed++) {
        row_order order = random_order(seed);
        order_place place = {1, 0};
        for (int64_t epoch = 1, steps = 0; epoch <= 3; epoch++) {
            bool seen[MOST_ROWS] = {0};
            int64_t count = 0;
            for (; place.epoch == epoch; place = order_advance(&order, place, 1), steps++) {
                for (int64_t i = 0; i < order_step_rows(&order, place); i++, count++) {
                    int64_t row = order_row(&order, place, i);
                    assert_in_range(row, 0, order.rows - 1);
                    assert_true(!seen[row] && (order.shuffle || row == count));
                    seen[row] = true;
                }
            }
            assert_int_equal(count, order.rows - (order.drop_last ? order.rows % order.batch : 0));
            assert_int_equal(steps, order_steps_through(&order, (order_place){1, 0}, epoch));
        }
    }
}

TEST(a_cursor_leads_where_stepping_does) {
    for (uint64_t seed = 0; seed < 200; seed++) {
        row_order order = random_order(seed);
        order_place stepped = {1, 0}, end = order_advance(&order, stepped, 100), read;
        for (int64_t step = 0; step <= 100; step++, stepped = order_advance(&order, stepped, 1)) {
            json_t *cursor = order_cursor(&order, stepped);
            assert_true(order_read_cursor(&order, cursor, &read));
            assert_same_place(read, stepped);
            assert_same_place(order_advance(&order, read, 100 - step), end);
            json_decref(cursor);
        }
    }
}

TEST(a_cursor_of_other_rows_gives_the_start) {
    row_order order = {10, 4, .name = 1}, other = {10, 4, .name = 2};
    json_t *cursor = order_cursor(&order, (order_place){3, 8});
    order_place read;
    assert_false(order_read_cursor(&other, cursor, &read));
    assert_same_place(read, (order_place){1, 0});
    assert_true(order_read_cursor(&order, NULL, &read));
    assert_same_place(read, (order_place){1, 0});
    json_decref(cursor);
}

TEST(a_mix_keeps_its_weights_and_goes_through_each_task) {
    enum { TASKS = 4, DRAWS = 1000 };
    for (uint64_t seed = 0; seed < 100; seed++) {
        uint64_t key = seed;
        order_share shares[TASKS];
        row_order order = {.batch = 1, .shuffle = seed % 4, .shares = shares, .share_count = 2 + (int)(seed % 3)};
        int64_t total = 0, drawn[TASKS] = {0}, uses[MOST_ROWS] = {0};
        for (int task = 0; task < order.share_count; task++) {
            shares[task] = (order_share){order.rows, .rows = 1 + draw(&key, MOST_ROWS / TASKS)};
            total += shares[task].weight = 1 + draw(&key, 20);
            order.rows += shares[task].rows;
        }
        for (int64_t step = 0; step < DRAWS; step++) {
            int64_t row = order_row(&order, order_advance(&order, (order_place){1, 0}, step), 0), task = 0;
            while (task + 1 < order.share_count && row >= shares[task + 1].first_row)
                task++;
            assert_int_equal(uses[row]++,
                             drawn[task]++ / shares[task].rows); /* no row comes again before all have come */
            assert_true(llabs(drawn[task] * total - (step + 1) * shares[task].weight) < TASKS * total);
        }
    }
}

/* A corpus in which token number n has this id, so that a row tells where it came from. */
static int32_t id_at(int64_t token) {
    return (int32_t)token * 100003;
}

static int32_t label_at(int64_t token) {
    return token % 7 == 3 ? LABEL_IGNORED : token % 7 == 5 ? (int32_t)token : id_at(token);
}

typedef struct {
    file_path folder;
    corpus data;
    int64_t record_of[MOST_TOKENS];
} sample;

static sample *sample_new(uint64_t *key, int64_t tokens, int64_t longest, bool has_whole_records) {
    sample *self = NEW(sample);
    self->folder = scratch_folder();
    file_path path = path_join(self->folder.text, "a.tokens");
    token_cache_writer *writer, *rival;
    error err;
    assert_ok(token_cache_create(path.text, &writer, &err) && token_cache_create(path.text, &rival, &err), &err);
    assert_null(rival);
    for (int64_t at = 0, record = 0; at < tokens; record++) {
        token_cache_add_record(writer, (corpus_record){.start = at, .line = -1}); /* without tokens, so dropped */
        token_cache_add_record(writer, (corpus_record){at, .first_target = 1, .line = record});
        for (int64_t left = 1 + draw(key, longest); left && at < tokens; left--, at++) {
            self->record_of[at] = record;
            assert_ok(token_cache_add_tokens(writer, &(int32_t){id_at(at)}, &(int32_t){label_at(at)}, 1, &err), &err);
        }
    }
    json_t *notes = json_build("{si}", "note", 5), *read = NULL;
    assert_ok(token_cache_commit(writer, has_whole_records, notes, &err), &err);
    token_cache_writer_free(writer);
    assert_true(token_cache_open(path.text, false, &self->data, &read) && json_equal(read, notes));
    json_decref(notes);
    json_decref(read);
    return self;
}

static void sample_free(sample *self) {
    token_cache_close(self->data.cache);
    folder_remove(self->folder.text);
    free(self);
}

TEST(the_cache_gives_back_any_stretch) {
    static const int64_t sizes[] = {1, 4095, 4096, 4097, 8192, MOST_TOKENS};
    static int32_t ids[MOST_TOKENS], labels[MOST_TOKENS];
    for (size_t each = 0; each < COUNT(sizes); each++) {
        uint64_t key = each;
        sample *made = sample_new(&key, sizes[each], 300, false);
        assert_int_equal(made->data.tokens, sizes[each]);
        assert_int_equal(made->data.records, made->record_of[sizes[each] - 1] + 1);
        for (int round = 0; round < 50; round++) {
            int64_t first = draw(&key, sizes[each]),
                    count = round ? draw(&key, sizes[each] - first) : sizes[each] - first;
            error err;
            assert_ok(corpus_read(&made->data, first, count, ids, labels, &err), &err);
            for (int64_t i = 0; i < count; i++)
                assert_true(ids[i] == id_at(first + i) && labels[i] == label_at(first + i));
            int64_t record = made->record_of[first];
            assert_int_equal(corpus_record_at(&made->data, record).line, record);
            assert_int_equal(corpus_record_holding(&made->data, first), record);
        }
        sample_free(made);
    }
}

/* Counts each token's uses. No record of a row may hold tokens of two of the corpus's. */
static void tally_row(const sample *made, const row_set *set, int64_t row, int *uses) {
    void *memory = allocate(1, (size_t)batch_builder_bytes(1, set->shape));
    batch_builder batch = batch_builder_in(memory, 1, set->shape);
    error err;
    assert_ok(row_set_append(set, row, &batch, &err), &err);
    assert_in_range(batch.token_count, 1, MIN(set->shape.longest_row, set->seq_len));
    assert_in_range(batch.record_count, 1, set->shape.most_records);
    for (int64_t record = 0; record < batch.record_count; record++) {
        int64_t from = batch.records[record], first = batch.input_ids[from] / id_at(1);
        assert_int_equal(batch.lines[record], made->record_of[first]);
        for (int64_t at = from, token = first; at < batch.records[record + 1]; at++, token++) {
            assert_int_equal(batch.input_ids[at], id_at(token));
            assert_int_equal(batch.labels[at], at == from ? LABEL_IGNORED : label_at(token));
            assert_int_equal(made->record_of[token], made->record_of[first]);
            uses[token]++;
        }
    }
    free(memory);
}

TEST(the_splits_hold_each_token_once) {
    const number_list percentages = {3, {72.5, 20, 7.5}};
    for (uint64_t seed = 0; seed < 120; seed++) {
        uint64_t key = seed;
        const row_rules rules = {2 + draw(&key, MOST_SEQ_LEN), .pack = seed % 3 > 0};
        int64_t tokens = 100 + draw(&key, 900), longest = rules.pack && seed % 2 ? 400 : rules.seq_len, unused = 0;
        sample *made = sample_new(&key, tokens, longest, seed % 3 == 1);
        int uses[1000] = {0};
        for (data_split split = 0; split < SPLIT_COUNT; split++) {
            row_selection selection = selection_of_split(&made->data, &percentages, split, (int64_t)seed, rules.pack);
            row_set set = row_set_new(&made->data, &selection, &rules);
            for (int64_t row = 0; row < set.count; row++)
                tally_row(made, &set, row, uses);
            row_set_free(&set);
        }
        for (int64_t token = 0; token < tokens; token++) {
            assert_in_range(uses[token], 0, 1);
            unused += !uses[token];
        }
        assert_in_range(unused, 0, seed % 3 == 2 ? SPLIT_COUNT : 0); /* packed text drops a last row of one token */
        sample_free(made);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_epoch_is_a_permutation),
        cmocka_unit_test(a_cursor_leads_where_stepping_does),
        cmocka_unit_test(a_cursor_of_other_rows_gives_the_start),
        cmocka_unit_test(a_mix_keeps_its_weights_and_goes_through_each_task),
        cmocka_unit_test(the_cache_gives_back_any_stretch),
        cmocka_unit_test(the_splits_hold_each_token_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
