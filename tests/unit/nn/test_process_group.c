/* The collectives, between real processes. */
#include "tests/unit/unit.h"

#include "base/random.h"
#include "tests/unit/forked.h"

static const int64_t counts[] = {1, 7, 65536, 65537, 300007};

static float *values_of(int rank, int64_t count, dtype precision) {
    float *values = NEW_ARRAY(float, count);
    uint16_t *narrow = NEW_ARRAY(uint16_t, 2 * count);
    random_normals(random_key(rank, "team"), 0, count, 1, values);
    dtype_narrow(precision, values, narrow, count);
    dtype_widen(precision, narrow, values, count);
    free(narrow);
    return values;
}

static float *sum_in_order(int size, int64_t count, dtype precision) {
    float *sum = values_of(0, count, precision), narrow;
    for (int rank = 1; rank < size; rank++) {
        float *next = values_of(rank, count, precision);
        for (int64_t i = 0; i < count; i++)
            sum[i] += next[i];
        free(next);
    }
    for (int64_t i = 0; i < count; i++) {
        dtype_narrow(precision, &sum[i], &narrow, 1);
        dtype_widen(precision, &narrow, &sum[i], 1);
    }
    return sum;
}

static void check_equal(float *have, float *want, int64_t first, int64_t count) {
    CHECK(memcmp((char *)(have + first), (char *)(want + first), (size_t)count * sizeof *have) == 0);
    free(have);
    free(want);
}

static void exchange_all_ways(process_group_settings settings, const void *context) {
    const int rank = settings.rank, size = settings.size;
    device *on;
    error err;
    CHECK(device_open((device_settings){"auto", 1, .precision = precision_of(*(const precision_kind *)context)}, &on,
                      &err));
    process_group *all = process_group_new(on, settings);
    for (const int64_t *count = counts; count < counts + COUNT(counts); count++) {
        float *x = values_of(rank, *count, on->settings.precision.activations);
        all_reduce_activations(all, (activation *)x, *count);
        check_equal(x, sum_in_order(size, *count, on->settings.precision.activations), 0, *count);

        x = values_of(rank, *count, DTYPE_F32);
        all_reduce_floats(all, x, *count);
        check_equal(x, sum_in_order(size, *count, DTYPE_F32), 0, *count);

        x = values_of(rank, size * *count, DTYPE_F32);
        reduce_scatter(all, STREAM_MAIN, x, x + rank * *count, *count);
        all_gather(all, STREAM_MAIN, x + rank * *count, x, *count * (int64_t)sizeof *x);
        check_equal(x, sum_in_order(size, size * *count, DTYPE_F32), 0, size * *count);
    }
    char own = (char)('a' + rank), said[4];
    all_gather_host(all, &own, said, 1);
    CHECK(memcmp(said, "abcd", (size_t)size) == 0);
}

TEST(every_rank_gets_the_sum_in_rank_order) {
    for (precision_kind precision = 0; precision < PRECISION_COUNT; precision++)
        run_forked(4 - (int)precision, exchange_all_ways, &precision);
}

typedef struct {
    int pipe[2];
    bool waiting;
} watcher;

static void note_waiting(void *context, int awaited) {
    watcher *self = context;
    self->waiting = awaited >= 0;
    CHECK(write(self->pipe[1], "", 1) == 1);
}

/* The second comes only once the first has been seen to wait. */
static void come_late(process_group_settings settings, const void *context) {
    watcher seen = *(const watcher *)context;
    device *on;
    error err;
    char said[2];
    CHECK(device_open((device_settings){"auto", .threads = 1}, &on, &err));
    settings.attend = note_waiting;
    settings.context = &seen;
    CHECK(settings.rank == 0 || read(seen.pipe[0], said, 1) == 1);
    process_group *all = process_group_new(on, settings);
    all_gather_host(all, "x", said, 1);
    CHECK(!seen.waiting && (settings.rank == 1 || process_group_waited_seconds(all) > 0));
}

TEST(a_waiting_rank_attends) {
    watcher shared = {0};
    assert_int_equal(pipe(shared.pipe), 0);
    run_forked(2, come_late, &shared);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_rank_gets_the_sum_in_rank_order),
        cmocka_unit_test(a_waiting_rank_attends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
