/* Every kernel of every table against `ref`, in every precision. With the argument `cuda` it takes that table instead:
 * a GPU's, or the host runner's. */
#include "unit.h"

#include "base/random.h"
#include "compute/trials.h"

static bool on_cuda;

/* NULL if this processor cannot run the table. */
static device *open_table(const char *table, int threads, dtype precision) {
    device *on = NULL;
    error err;
    bool opened = device_open((device_settings){table, threads, .precision = precision}, &on, &err);
    assert_ok(opened || !text_equal(table, "cuda"), &err);
    return on;
}

static void assert_matches(const trial *got, const trial *expected, bool same_bits) {
    error err;
    assert_ok(trial_matches(got, expected, same_bits, &err) ||
                  wrap(&err, "%s in %s", got->on->settings.table, dtype_name(got->on->settings.precision)),
              &err);
}

/* A second run, on other threads, must give the same bits. */
static void check_table(const kernel_trial *kernel, const char *table, dtype precision, uint64_t seeds) {
    device *ref = open_table("ref", 1, precision), *several = open_table(table, 3, precision);
    device *single = on_cuda ? several : open_table(table, 1, precision);
    for (uint64_t seed = 0; several && seed < seeds; seed++) {
        trial *expected = trial_run(kernel, ref, seed), *got = trial_run(kernel, several, seed);
        assert_matches(got, expected, false);
        if (!on_cuda || seed % 8 == 1) {
            trial *again = trial_run(kernel, single, seed);
            assert_matches(again, got, !text_equal(table, "onednn"));
            trial_free(again);
        }
        trial_free(got);
        trial_free(expected);
    }
    device_free(on_cuda ? NULL : single);
    device_free(several);
    device_free(ref);
}

static void kernel_matches_ref(void **state) {
    const kernel_trial *kernel = *state;
    const bool is_matmul = text_equal(kernel->name, "matmul");
    for (dtype precision = DTYPE_F32; on_cuda && precision <= DTYPE_F16; precision++)
        check_table(kernel, "cuda", precision, is_matmul ? 56 : 18);
    if (on_cuda)
        return;
    check_table(kernel, "sse2", DTYPE_F32, is_matmul ? 140 : 56);
    check_table(kernel, "avx2", DTYPE_F32, is_matmul ? 280 : 56);
    check_table(kernel, "avx512", DTYPE_F32, is_matmul ? 140 : 56);
    if (is_matmul)
        check_table(kernel, "onednn", DTYPE_F32, 140);
    if (text_starts(kernel->name, "convolve"))
        check_table(kernel, "onednn", DTYPE_F32, 16);
    check_table(kernel, "auto", DTYPE_BF16, is_matmul ? 140 : 5);
    check_table(kernel, "auto", DTYPE_F16, 5);
}

/* On a GPU it is widened in pieces, in either direction. */
static void try_large_frozen_matrix(trial *t) {
    enum { SIDE = 3000 };
    const void *a = trial_random(t, AS_ACTIVATION, SIDE, 0.01F);
    const void *b = trial_random(t, AS_BF16, SIDE * SIDE, 1);
    const float *bias = trial_random(t, AS_FLOAT, SIDE, 1);
    const void *addend = trial_random(t, AS_ACTIVATION, SIDE, 1);
    LAUNCH(t->on, matmul, 1, SIDE, SIDE, {a, SIDE, false}, {b, SIDE, t->seed == 1}, DTYPE_BF16, 1,
           trial_random(t, AS_ACTIVATION, SIDE, NAN), SIDE, false, addend, bias);
}

TEST(a_16_bit_matrix_may_be_larger_than_the_workspace) {

    check_table(&(kernel_trial){"matmul", try_large_frozen_matrix}, "cuda", DTYPE_F32, 2);
}

TEST(rows_are_ordered_by_index_then_by_place) {
    enum { ROWS = 3000 };
    int32_t index[ROWS], order[ROWS];
    for (int row = 0; row < ROWS; row++)
        index[row] = (int32_t)(random_bits(1, (uint64_t)row % 700) >> (33 + row % 31)) - 1;
    row_order(index, ROWS, order);
    for (int i = 1; i < ROWS; i++)
        assert_true(index[order[i - 1]] < index[order[i]] ||
                    (index[order[i - 1]] == index[order[i]] && order[i - 1] < order[i]));
}

int main(int argc, char **argv) {
    on_cuda = argc > 1 && text_equal(argv[1], "cuda");
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    struct CMUnitTest tests[64] = {cmocka_unit_test(rows_are_ordered_by_index_then_by_place)};
    size_t count = 1;
    if (on_cuda)
        tests[count++] = (struct CMUnitTest)cmocka_unit_test(a_16_bit_matrix_may_be_larger_than_the_workspace);
    for (const kernel_trial *kernel = kernel_trials; kernel->name; kernel++)
        tests[count++] = (struct CMUnitTest){kernel->name, kernel_matches_ref, .initial_state = (void *)kernel};
    return _cmocka_run_group_tests("kernels", tests, count, NULL, NULL);
}
