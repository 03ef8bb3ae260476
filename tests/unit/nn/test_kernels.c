/* Every kernel of every table against `ref`, in every precision. With the argument `cuda` it takes that table instead:
 * a GPU's, or the host runner's. */
#include "tests/unit/unit.h"

#include <omp.h>

#include "base/random.h"
#include "base/text.h"
#include "compute/checks/trials.h"
#include "compute/plugin.h"
#include "compute/tables.h"

static bool on_cuda;

static bool on_host_runner(void) {
    return getenv(PLUGIN_FOLDER_VARIABLE) != NULL;
}

static device *open_table(const char *table, int threads, precision_kind precision) {
    device *on = NULL;
    error err;
    assert_ok(device_open((device_settings){table, threads, .precision = precision_of(precision)}, &on, &err), &err);
    return on;
}

static void assert_matches(const trial *got, const trial *expected, bool same_bits) {
    error err;
    assert_ok(trial_matches(got, expected, same_bits, &err) ||
                  wrap(&err, "%s in %s", got->on->settings.table, precision_name(got->on->settings.precision)),
              &err);
}

/* A second run, on other threads, must give the same bits. Returns a GPU's calls. */
static path_counts check_table(const kernel_trial *kernel, const char *table, precision_kind precision,
                               uint64_t seeds) {
    device *ref = open_table("ref", 1, precision), *several = open_table(table, 3, precision);
    device *single = on_cuda ? several : open_table(table, 1, precision);
    const bool few = getenv("FEW_SEEDS"); /* and not seed 0, which is the largest */
    for (uint64_t seed = few; seed < (few ? MIN(seeds, 14) : seeds); seed++) {
        trial *expected = trial_run(kernel, ref, seed), *got = trial_run(kernel, several, seed);
        assert_matches(got, expected, false);
        if (!on_cuda || !on_host_runner() || seed % 8 == 1) {
            trial *again = trial_run(kernel, single, seed);
            assert_matches(again, got, true);
            trial_free(again);
        }
        trial_free(got);
        trial_free(expected);
    }
    /* Where cuDNN is wrong our own result is used, which is all that the comparisons above have seen. */
    for (int i = 0; i < several->paths.slow_count; i++)
        if (several->paths.slow[i].kind == SLOW_WRONG)
            assert_string_equal(several->paths.slow[i].cause, "");
    const path_counts calls = several->paths.calls;
    device_free(on_cuda ? NULL : single);
    device_free(several);
    device_free(ref);
    return calls;
}

/* Or cuDNN would serve the usual shapes, and our own kernels would meet only the odd ones. */
static void check_without_cudnn(const kernel_trial *kernel, precision_kind precision, uint64_t seeds) {
    char *before = text_copy(getenv("GRADPIPE_CUDA_OFF") ? getenv("GRADPIPE_CUDA_OFF") : "");
    setenv("GRADPIPE_CUDA_OFF", "cudnn", 1);
    check_table(kernel, "cuda", precision, seeds);
    setenv("GRADPIPE_CUDA_OFF", before, 1);
    free(before);
}

static void skip_unless_it_runs_here(const char *table) {
    if (!table_named(table).runs_here)
        skip();
}

typedef struct {
    const kernel_trial *kernel;
    const char *table;
    char name[80];
} kernel_case;

static void cuda_kernel_matches_ref(void **state) {
    const kernel_trial *kernel = ((const kernel_case *)*state)->kernel;
    const bool has_cudnn = text_starts(kernel->name, "attention") || text_starts(kernel->name, "convolve");
    for (precision_kind precision = 0; precision < PRECISION_COUNT; precision++) {
        check_without_cudnn(kernel, precision, text_equal(kernel->name, "matmul") ? 56 : 18);
        if (has_cudnn && (precision == PRECISION_BF16 || !on_host_runner()))
            check_table(kernel, "cuda", precision, on_host_runner() ? 2 : 18);
    }
}

/* All tables round to 16 bits in the same way, so `auto` stands for them there. */
static void cpu_kernel_matches_ref(void **state) {
    const kernel_case *each = *state;
    const bool is_matmul = text_equal(each->kernel->name, "matmul");
    skip_unless_it_runs_here(each->table);
    if (text_equal(each->table, "auto")) {
        check_table(each->kernel, "auto", PRECISION_BF16, is_matmul ? 140 : 5);
        check_table(each->kernel, "auto", PRECISION_FP16, 5);
    } else {
        check_table(each->kernel, each->table, PRECISION_FP32,
                    !is_matmul                        ? 56
                    : text_equal(each->table, "avx2") ? 280
                                                      : 140);
    }
}

/* On a GPU it is widened in pieces, in either direction. The odd stride keeps the kernel for few rows out of it. */
static void try_large_frozen_matrix(trial *t) {
    enum { SIDE = 3000 };
    const void *a = trial_random(t, AS_ACTIVATION, SIDE, 0.01F);
    const void *b = trial_random(t, AS_BF16, SIDE * SIDE, 1);
    const float *bias = trial_random(t, AS_FLOAT, SIDE, 1);
    const void *addend = trial_random(t, AS_ACTIVATION, SIDE, 1);
    LAUNCH(t->on, matmul, .m = 1, .n = SIDE, .k = SIDE, .a = {a, SIDE + 4, false}, .b = {b, SIDE, t->seed == 1},
           .b_type = DTYPE_BF16, .factor = 1, .out = trial_random(t, AS_ACTIVATION, SIDE, NAN), .out_stride = SIDE,
           .float_out = false, .addend = addend, .bias = bias);
}

TEST(a_16_bit_matrix_may_be_larger_than_the_workspace) {
    check_table(&(kernel_trial){"matmul", try_large_frozen_matrix}, "cuda", PRECISION_FP32, 2);
}

static void try_large_four_bit_matrix(trial *t) {
    enum { SIDE = 2944 };
    const void *a = trial_random(t, AS_ACTIVATION, SIDE, 0.01F);
    const void *b = trial_four_bit_weights(t, DTYPE_NF4, SIDE * SIDE);
    const float *bias = trial_random(t, AS_FLOAT, SIDE, 1);
    const void *addend = trial_random(t, AS_ACTIVATION, SIDE, 1);
    LAUNCH(t->on, matmul, .m = 1, .n = SIDE, .k = SIDE, .a = {a, SIDE + 4, false}, .b = {b, SIDE, t->seed == 1},
           .b_type = DTYPE_NF4, .factor = 1, .out = trial_random(t, AS_ACTIVATION, SIDE, NAN), .out_stride = SIDE,
           .float_out = false, .addend = addend, .bias = bias);
}

TEST(long_a_4_bit_matrix_may_be_larger_than_the_workspace) {
    check_table(&(kernel_trial){"matmul", try_large_four_bit_matrix}, "cuda", PRECISION_FP32, 2);
}

/* Of each narrow type in turn, with sums of several layers and a panel that is not whole. */
static matmul_args make_narrow_product(trial *t, int64_t rows) {
    static const dtype types[] = {DTYPE_BF16, DTYPE_NF4,  DTYPE_F16,      DTYPE_MXFP4,
                                  DTYPE_FP4,  DTYPE_BF16, DTYPE_NF4_PLAIN};
    static const int64_t depths[] = {576, 960, 32, 352};
    const precision_policy precision = t->on->settings.precision;
    const int64_t n = 70, k = depths[(t->seed + t->seed / COUNT(types) * 2) % COUNT(depths)];
    matmul_args args = {rows,
                        n,
                        k,
                        .b_type = types[t->seed % COUNT(types)],
                        .factor = t->seed % 2 ? 1 : 0.3F,
                        .out_stride = n + 1,
                        .float_out = t->seed % 3 == 0};
    if (dtype_is_float(args.b_type) && precision_is_mixed(precision))
        args.b_type = precision.matrices;
    args.a = (matmul_operand){trial_random(t, AS_ACTIVATION, rows * k, 1 / sqrtf((float)k)), k, false};
    args.b = (matmul_operand){dtype_is_float(args.b_type) ? trial_random(t, (trial_storage)args.b_type, n * k, 1)
                                                          : trial_four_bit_weights(t, args.b_type, n * k),
                              k, true};
    if (t->seed % COUNT(types) == 5)
        args.b.stride = n, args.b.transposed = false;
    args.addend = trial_random(t, args.float_out ? AS_FLOAT : AS_ACTIVATION, rows * args.out_stride, 1);
    args.bias = t->seed % 5 ? trial_random(t, AS_FLOAT, n, 1) : NULL;
    args.out = trial_random(t, args.float_out ? AS_FLOAT : AS_ACTIVATION, rows * args.out_stride, 1);
    return args;
}

static void try_few_rows(trial *t) {
    const matmul_args args = make_narrow_product(t, 1 + (int64_t)t->seed % 8);
    t->on->kernels.matmul(t->on, &args);
}

TEST(few_rows_read_narrow_weights_where_they_lie) {
    for (precision_kind precision = 0; precision < PRECISION_COUNT; precision++)
        assert_true(check_table(&(kernel_trial){"matmul", try_few_rows}, "cuda", precision, 8).of[PATH_MATMUL_OWN] > 0);
}

static void compare_few_rows_with_many(trial *t) {
    static const int64_t counts[] = {1, 2, 3, 5, 6, 7, 23};
    matmul_args args = make_narrow_product(t, 130);
    t->on->kernels.matmul(t->on, &args);
    const float *of_many = args.out;
    for (size_t i = 0; i < COUNT(counts); i++) {
        args.m = counts[i], args.out = trial_random(t, AS_FLOAT, args.m * args.out_stride, NAN);
        t->on->kernels.matmul(t->on, &args);
        for (int64_t at = 0; at < args.m * args.out_stride; at += args.out_stride)
            assert_memory_equal((float *)args.out + at, of_many + at, (size_t)args.n * sizeof(float));
    }
}

TEST(few_rows_have_the_bits_that_they_have_among_many) {
    static const char *const tables[] = {"sse2", "avx2", "avx512", "auto", "auto"};
    for (size_t i = 0; i < COUNT(tables); i++) {
        if (!table_named(tables[i]).runs_here)
            continue;
        device *on = open_table(tables[i], 1, i < 3 ? PRECISION_FP32 : i == 3 ? PRECISION_BF16 : PRECISION_FP16);
        for (uint64_t seed = 0; seed < 14; seed++)
            trial_free(trial_run(&(kernel_trial){"matmul", compare_few_rows_with_many}, on, seed));
        device_free(on);
    }
}

/* Records that add up to `tokens`: one of them, a long one among short ones, or all of any length. */
static void attend_ragged(trial *t, int32_t tokens, bool bidirectional) {
    static const int64_t widths[] = {64, 128, 64, 40, 128, 192, 96, 512, 64, 256}, groups[] = {2, 1, 4, 3},
                         windows[] = {0, 0, 0, 150, 31};
    const int64_t width = widths[t->seed % COUNT(widths)];
    const attention_layout layout = {width > 192 ? 2 : groups[t->seed % COUNT(groups)],
                                     1,
                                     width,
                                     windows[t->seed % COUNT(windows)],
                                     .scale = width > 192 ? 0.05F : 0.1F,
                                     .score_cap = t->seed % 7 == 2 ? 2 : 0,
                                     .bidirectional = bidirectional};
    const int32_t first = t->seed % 3 == 0 ? tokens : t->seed % 3 == 1 ? tokens * 3 / 4 : 1;
    const int32_t most = t->seed % 3 == 1 ? tokens / 16 : tokens / 2;
    int32_t *offsets = NEW_ARRAY(int32_t, tokens + 1), records = 0;
    for (; offsets[records] < tokens; records++) {
        const int32_t length = records == 0 ? first : 1 + (int32_t)trial_pick(t, 100 + (uint64_t)records, most);
        offsets[records + 1] = MIN(offsets[records] + length, tokens);
    }
    trial_attend(t, layout, offsets, records, 1);
    free(offsets);
}

static void try_several_blocks(trial *t) {
    attend_ragged(t, 290, false);
}

static void try_blocks_in_both_directions(trial *t) {
    attend_ragged(t, 170, true);
}

static void try_2048_tokens(trial *t) {
    attend_ragged(t, 2048, t->seed % 4 == 3);
}

/* The GPU's shared memory and its number of multiprocessors decide the blocks, the buffers and the heads in a block. */
static void check_kinds_of_gpu(const kernel_trial *kernel, precision_kind precision, uint64_t seeds) {
    for (int small = 0; small < 1 + on_host_runner(); small++) {
        setenv("HOST_RUNNER_MAJOR", small ? "8" : "9", 1);
        setenv("HOST_RUNNER_MULTIPROCESSORS", small ? "1" : "132", 1);
        check_without_cudnn(kernel, precision, seeds);
    }
    unsetenv("HOST_RUNNER_MAJOR");
    unsetenv("HOST_RUNNER_MULTIPROCESSORS");
}

/* Teams of each size, with whole slices and without, over several blocks. */
static void try_wide_heads(trial *t) {
    static const int64_t widths[] = {512, 256, 330}, windows[] = {0, 0, 20};
    const attention_layout layout = {
        2, 1, widths[t->seed], windows[t->seed], .scale = 0.05F, .score_cap = t->seed == 1 ? 2 : 0};
    trial_attend(t, layout, (const int32_t[]){0, 3, t->seed == 1 ? 73 : 40}, 2, 1);
}

TEST(the_widest_heads_fit_every_gpu) {
    check_kinds_of_gpu(&(kernel_trial){"attention", try_wide_heads}, PRECISION_BF16, 3);
    check_kinds_of_gpu(&(kernel_trial){"attention", try_wide_heads}, PRECISION_FP32, 3);
}

/* On the host runner these act as a T4, whose launches fail with more than 64 KiB of shared memory. */
static int become_turing(void **state) {
    (void)state;
    return setenv("HOST_RUNNER_MAJOR", "7", 1) | setenv("HOST_RUNNER_MINOR", "5", 1);
}

static int leave_turing(void **state) {
    (void)state;
    return unsetenv("HOST_RUNNER_MAJOR") | unsetenv("HOST_RUNNER_MINOR");
}

TEST(turing_has_its_own_way_through_shared_memory) {
    for (const kernel_trial *kernel = kernel_trials; kernel->name; kernel++)
        if (strstr(kernel->name, "attention") || strstr(kernel->name, "delta") || text_starts(kernel->name, "grouped"))
            check_table(kernel, "cuda", PRECISION_FP16, 2);
    check_table(&(kernel_trial){"attention", try_wide_heads}, "cuda", PRECISION_FP16, 3);
}

TEST(long_trials_of_every_kernel_pass_on_turing) {
    for (precision_kind precision = PRECISION_FP32; precision <= PRECISION_FP16; precision += PRECISION_FP16) {
        device *on = open_table("cuda", 1, precision);
        for (const kernel_trial *kernel = kernel_trials; kernel->name; kernel++)
            if (trial_applies(kernel, on))
                check_without_cudnn(kernel, precision, 18);
        device_free(on);
    }
    check_table(&(kernel_trial){"attention", try_several_blocks}, "cuda", PRECISION_FP16, 10);
    check_table(&(kernel_trial){"attention", try_blocks_in_both_directions}, "cuda", PRECISION_FP16, 10);
}

/* In any order, so that every GPU has a backward kernel of cuDNN's. The seed is 1 for a cap. */
static void try_usual_heads(trial *t) {
    t->on->settings.may_vary = true;
    trial_attend(t, (attention_layout){2, 1, 64, .scale = 0.125F, .score_cap = (float)t->seed},
                 (const int32_t[]){0, 32, 64}, 2, 1);
}

TEST(cudnn_is_not_given_a_cap) {
    const path_counts calls = check_table(&(kernel_trial){"attention", try_usual_heads}, "cuda", PRECISION_BF16, 2);
    assert_int_equal(calls.of[PATH_ATTENTION_CUDNN], 1);
    assert_int_equal(calls.of[PATH_ATTENTION_GRAD_CUDNN], 1);
    assert_int_equal(calls.of[PATH_ATTENTION_OWN], 2); /* that seed runs twice */
    assert_int_equal(calls.of[PATH_ATTENTION_GRAD_OWN], 2);
}

TEST(blocks_of_keys_take_turns_at_the_gradients) {
    check_kinds_of_gpu(&(kernel_trial){"attention", try_several_blocks}, PRECISION_BF16, 6);
}

TEST(so_they_do_in_both_directions) {
    check_kinds_of_gpu(&(kernel_trial){"attention", try_blocks_in_both_directions}, PRECISION_BF16, 5);
}

/* Equal and ragged records, with a window and without. */
static void try_encoder_heads(trial *t) {
    t->on->settings.may_vary = true;
    trial_attend(t, (attention_layout){2, 2, 64, t->seed < 2 ? 0 : 9, .scale = 0.125F, .bidirectional = true},
                 (const int32_t[]){0, t->seed % 2 ? 41 : 32, 64}, 2, 1);
}

TEST(cudnn_serves_both_directions) {
    const path_counts calls = check_table(&(kernel_trial){"attention", try_encoder_heads}, "cuda", PRECISION_BF16, 4);
    assert_int_equal(calls.of[PATH_ATTENTION_CUDNN], 5); /* one seed runs twice */
    assert_int_equal(calls.of[PATH_ATTENTION_GRAD_CUDNN], 5);
}

/* On a GPU each batch is also run twice, and this many blocks would show an order that varies. */
TEST(long_ragged_batches_agree_with_ref_and_repeat) {
    const kernel_trial kernel = {"attention", try_2048_tokens};
    const char *asked = getenv("LONG_BATCHES");
    const int64_t batches = asked ? strtoll(asked, NULL, 10) : 4;
    check_kinds_of_gpu(&kernel, PRECISION_BF16, batches);
    check_without_cudnn(&kernel, PRECISION_FP16, divide_up(batches, 4));
    check_without_cudnn(&kernel, PRECISION_FP32, divide_up(batches, 8));
    const path_counts calls = check_table(&kernel, "cuda", PRECISION_BF16, divide_up(batches, 2));
    device *on = open_table("cuda", 1, PRECISION_BF16);
    assert_true(calls.of[PATH_ATTENTION_GRAD_CUDNN] > 0 || !gpu_has_hopper_backward(on->settings.capability) ||
                plugin_feature_is_off("cudnn"));
    device_free(on);
}

/* Many times the blocks that a large GPU runs at once, and enough that heads share them. */
static void try_many_chats(trial *t) {
    int32_t offsets[101] = {0};
    for (uint64_t record = 0; record < 100; record++)
        offsets[record + 1] = offsets[record] + 100 + (int32_t)trial_pick(t, 100 + record, 41);
    trial_attend(t, (attention_layout){16, 4, 64, .scale = 0.125F}, offsets, 100, 1);
}

TEST(long_queues_of_blocks_agree_with_ref_and_repeat) {
    check_without_cudnn(&(kernel_trial){"attention", try_many_chats}, PRECISION_BF16, 1);
}

#define LARGE_KERNELS(K) K(route_grad) K(grouped_matmul) K(grouped_weight_grad) K(delta_rule) K(delta_rule_grad)
#define DEFINE_LARGE(name)                   \
    static void try_large_##name(trial *t) { \
        t->is_large = true;                  \
        t->seed = 1;                         \
        try_##name(t);                       \
    }
LARGE_KERNELS(DEFINE_LARGE)

TEST(long_recurrences_and_many_experts_agree_with_ref_and_repeat) {
#define CHECK_LARGE(name) check_table(&(kernel_trial){#name, try_large_##name}, "cuda", PRECISION_BF16, 1);
    LARGE_KERNELS(CHECK_LARGE)
}

/* A token takes the last expert, and looks up the last row of the same tensor. Only that expert's part is touched. */
static void try_huge_tensor(trial *t) {
    enum { EXPERTS = 1025, N = 256, K = 8192 };
    const int64_t expert_bytes = dtype_bytes(DTYPE_BF16, N * K);
    char *weights = device_take(t->on, EXPERTS * expert_bytes);
    device_copy(t->on, STREAM_MAIN, weights + (EXPERTS - 1) * expert_bytes, trial_random(t, AS_BF16, N * K, 1),
                expert_bytes);
    const int32_t offsets[EXPERTS + 1] = {[EXPERTS] = 1}, last_row = EXPERTS * N - 1;
    const expert_groups groups = {1, EXPERTS, 1, .offsets = trial_copy(t, AS_BITS, EXPERTS + 1, offsets)};
    const activation *x = trial_random(t, AS_ACTIVATION, K, 0.01F);
    LAUNCH(t->on, grouped_matmul, .groups = groups, .n = N, .k = K, .a = {x, false}, .b = weights, .b_transposed = true,
           .b_type = DTYPE_BF16, .factor = 1, .out = trial_random(t, AS_ACTIVATION, N, NAN));
    const int32_t *index = trial_copy(t, AS_BITS, 1, &last_row);
    LAUNCH(t->on, gather_rows, .rows = 1, .width = K, .index = index, .table = weights, .table_type = DTYPE_BF16,
           .out = trial_random(t, AS_ACTIVATION, K, NAN));
    device_release(t->on, weights, EXPERTS * expert_bytes);
}

/* As a large mixture's experts have, and Gemma 4's table of per-layer inputs. */
TEST(long_tensors_may_have_more_elements_than_an_int_counts) {
    setenv("HOST_RUNNER_BYTES", "8000000000", 1);
    check_table(&(kernel_trial){"a huge tensor", try_huge_tensor}, "cuda", PRECISION_BF16, 1);
    unsetenv("HOST_RUNNER_BYTES");
}

/* Its seed is the number of records, which are equal if that is even. Each counts as 128 x 128 scores. */
static void try_many_short_records(trial *t) {
    int32_t offsets[65] = {0};
    for (uint64_t record = 0; record < t->seed; record++)
        offsets[record + 1] = offsets[record] + (t->seed % 2 ? 1 + (int32_t)(record % 5) : 4);
    trial_attend(t, (attention_layout){24, 2, 8, .scale = 0.3F}, offsets, (int64_t)t->seed, 1);
}

static void assert_backward_path(const char *version, uint64_t records, kernel_path path) {
    setenv("HOST_RUNNER_CUDNN_VERSION", version, 1);
    const kernel_trial kernel = {"attention", try_many_short_records};
    device *ref = open_table("ref", 1, PRECISION_BF16), *on = open_table("cuda", 1, PRECISION_BF16);
    trial *expected = trial_run(&kernel, ref, records), *got = trial_run(&kernel, on, records);
    assert_matches(got, expected, false);
    assert_int_equal(on->paths.calls.of[path], 1);
    trial_free(got);
    trial_free(expected);
    device_free(on);
    device_free(ref);
    unsetenv("HOST_RUNNER_CUDNN_VERSION");
}

TEST(scores_that_do_not_fit_and_empty_records_need_a_recent_cudnn) {
    assert_backward_path("91900", 64, PATH_ATTENTION_GRAD_CUDNN); /* in two groups */
    assert_backward_path("91900", 5, PATH_ATTENTION_GRAD_OWN);
    assert_backward_path("92500", 5, PATH_ATTENTION_GRAD_CUDNN);
    assert_backward_path("92500", 47, PATH_ATTENTION_GRAD_CUDNN);
    setenv("HOST_RUNNER_CUDNN", "greedy", 1);
    assert_backward_path("91900", 3, PATH_ATTENTION_GRAD_OWN);
    assert_backward_path("92500", 3, PATH_ATTENTION_GRAD_CUDNN);
    unsetenv("HOST_RUNNER_CUDNN");
}

/* At seed 1, fp16 keeps too little of the gradient to judge cuDNN's by. */
static void try_small_gradient(trial *t) {
    trial_attend(t, (attention_layout){2, 1, 64, .scale = 0.125F}, (const int32_t[]){0, 32, 64}, 2,
                 t->seed ? 1e-5F : 1);
}

TEST(a_resumed_run_gets_the_bits_of_one_that_trusts_cudnn) {
    const kernel_trial kernel = {"attention", try_small_gradient};
    device *unbroken = open_table("cuda", 1, PRECISION_FP16), *resumed = open_table("cuda", 1, PRECISION_FP16);
    trial_free(trial_run(&kernel, unbroken, 0));
    trial *expected = trial_run(&kernel, unbroken, 1), *got = trial_run(&kernel, resumed, 1);
    assert_true(unbroken->gpu->take_settled(unbroken) && !resumed->gpu->take_settled(resumed));
    assert_matches(got, expected, true);
    trial_free(got);
    trial_free(expected);
    device_free(resumed);
    device_free(unbroken);
}

/* The host runner does nothing until something waits for it. */
TEST(a_pass_of_images_is_written_without_waiting_for_the_last) {
    const int64_t bytes = 40 << 20;
    device *on = open_table("cuda", 1, PRECISION_BF16);
    device_reserve_writes(on, bytes);
    char *images = allocate(1, (size_t)bytes), last = 0, *to = device_take(on, bytes);
    images[bytes - 1] = 7;
    stream_mark *before = on->gpu->mark(on, STREAM_MAIN);
    device_write(on, to, images, bytes);
    assert_false(on->gpu->mark_passed(on, before, false));
    device_read(on, &last, to + bytes - 1, 1);
    assert_int_equal(last, 7);
    free(images);
    device_free(on);
}

/* Few heads of long records, which a large process group has to cut up. */
static void attend_long(trial *t, bool bidirectional) {
    static const int64_t windows[] = {0, 0, 7, 50, 96, 200};
    const int32_t first = 190 + (int32_t)trial_pick(t, 0, 300), records = 1 + (int32_t)trial_pick(t, 1, 2);
    const int32_t offsets[] = {0, first, first + 1 + (int32_t)trial_pick(t, 2, 150)};
    const attention_layout layout = {1 + trial_pick(t, 3, 2),
                                     1,
                                     20,
                                     windows[t->seed % COUNT(windows)],
                                     .scale = 0.2F,
                                     .score_cap = t->seed % 3 == 1 ? 1.5F : 0,
                                     .alibi = t->seed % 5 == 0 && !bidirectional,
                                     .bidirectional = bidirectional};
    const int64_t tokens = offsets[records], outputs = tokens * layout.heads * layout.head_width;
    const int64_t inputs = tokens * attention_qkv_width(&layout);
    attention_args args = {.shape = {layout, tokens, records, first},
                           .offsets = trial_copy(t, AS_BITS, 3, offsets),
                           .qkv = trial_random(t, AS_ACTIVATION, inputs, 1),
                           .out = trial_random(t, AS_ACTIVATION, outputs, NAN),
                           .log_sum = trial_random(t, AS_FLOAT, tokens * layout.heads, NAN)};
    args.workspace_floats = t->on->kernels.attention_workspace_floats(t->on, &args.shape, true);
    args.workspace = trial_random(t, AS_SCRATCH, args.workspace_floats, NAN);
    t->on->kernels.attention(t->on, &args);
    LAUNCH(t->on, attention_grad, .forward = args, .out_grad = trial_random(t, AS_ACTIVATION, outputs, 1),
           .qkv_grad = trial_random(t, AS_ACTIVATION, inputs, NAN));
}

static void try_long_attention(trial *t) {
    attend_long(t, false);
}

static void try_long_attention_in_both_directions(trial *t) {
    attend_long(t, true);
}

/* Several layers and blocks, with an odd last term. */
static void try_large_matmul(trial *t) {
    const int64_t m = 130 + trial_pick(t, 0, 270), n = 30 + trial_pick(t, 1, 900), k = 1 + 2 * trial_pick(t, 2, 600);
    const bool a_turned = t->seed & 1, b_turned = t->seed & 2;
    const void *a = trial_random(t, AS_ACTIVATION, m * k, 0.1F), *b = trial_random(t, AS_ACTIVATION, k * n, 1);
    void *out = trial_random(t, AS_ACTIVATION, m * n, 1);
    LAUNCH(t->on, matmul, .m = m, .n = n, .k = k, .a = {a, a_turned ? m : k, a_turned},
           .b = {b, b_turned ? k : n, b_turned}, .b_type = DTYPE_F32, .factor = 1, .out = out, .out_stride = n,
           .float_out = false, .addend = out, .bias = trial_random(t, AS_FLOAT, n, 1));
}

/* Without `at_once` a kernel gets one thread where it asked for a process group, so the first share takes over from
 * all. */
static void check_process_groups(const kernel_trial *kernel, const char *table, precision_kind precision,
                                 uint64_t seeds, bool at_once) {
    static const int process_groups[] = {2, 5, 16};
    device *single = open_table(table, 1, precision);
    for (uint64_t seed = 0; seed < seeds; seed++) {
        device *several = open_table(table, process_groups[seed / 2 % COUNT(process_groups)], precision);
        trial *expected = trial_run(kernel, single, seed);
        omp_set_max_active_levels(at_once);
        trial *got = trial_run(kernel, several, seed);
        omp_set_max_active_levels(1);
        assert_matches(got, expected, true);
        trial_free(got);
        trial_free(expected);
        device_free(several);
    }
    device_free(single);
}

TEST(heads_that_are_cut_up_keep_their_bits) {
    const kernel_trial kernel = {"attention", try_long_attention};
    check_table(&kernel, "auto", PRECISION_FP32, 4);
    check_process_groups(&kernel, "auto", PRECISION_FP32, 36, true);
    check_process_groups(&kernel, "sse2", PRECISION_FP32, 18, true);
}

TEST(heads_in_both_directions_keep_theirs) {
    const kernel_trial kernel = {"attention", try_long_attention_in_both_directions};
    check_table(&kernel, "auto", PRECISION_FP32, 6);
    check_process_groups(&kernel, "auto", PRECISION_FP32, 18, true);
}

static void check_taking_over(const char *table, precision_kind precision) {
    skip_unless_it_runs_here(table);
    for (int at_once = 0; at_once < 2; at_once++)
        check_process_groups(&(kernel_trial){"matmul", try_large_matmul}, table, precision, 4, at_once);
}

TEST(work_that_is_taken_over_keeps_its_bits) {
    check_taking_over("auto", PRECISION_BF16);
}

TEST(so_it_does_with_avx2) {
    check_taking_over("avx2", PRECISION_FP32);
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

typedef VECTOR(struct CMUnitTest) test_list;
#define ADD_TEST(list, name) PUSH(list, (struct CMUnitTest)cmocka_unit_test(name))

#define ADD_TURING_TEST(list, name) \
    PUSH(list, (struct CMUnitTest)cmocka_unit_test_setup_teardown(name, become_turing, leave_turing))

static void add_cuda_tests(test_list *tests) {
    ADD_TEST(tests, a_16_bit_matrix_may_be_larger_than_the_workspace);
    ADD_TEST(tests, few_rows_read_narrow_weights_where_they_lie);
    ADD_TEST(tests, blocks_of_keys_take_turns_at_the_gradients);
    ADD_TEST(tests, so_they_do_in_both_directions);
    ADD_TEST(tests, the_widest_heads_fit_every_gpu);
    if (on_host_runner()) {
        ADD_TURING_TEST(tests, turing_has_its_own_way_through_shared_memory);
        if (getenv("LONG_BATCHES"))
            ADD_TURING_TEST(tests, long_trials_of_every_kernel_pass_on_turing);
        ADD_TEST(tests, cudnn_serves_both_directions);
        ADD_TEST(tests, cudnn_is_not_given_a_cap);
        ADD_TEST(tests, a_resumed_run_gets_the_bits_of_one_that_trusts_cudnn);
        ADD_TEST(tests, a_pass_of_images_is_written_without_waiting_for_the_last);
        ADD_TEST(tests, scores_that_do_not_fit_and_empty_records_need_a_recent_cudnn);
    }
    if (!on_host_runner() || getenv("LONG_BATCHES")) {
        ADD_TEST(tests, long_a_4_bit_matrix_may_be_larger_than_the_workspace);
        ADD_TEST(tests, long_ragged_batches_agree_with_ref_and_repeat);
        ADD_TEST(tests, long_queues_of_blocks_agree_with_ref_and_repeat);
        ADD_TEST(tests, long_recurrences_and_many_experts_agree_with_ref_and_repeat);
        ADD_TEST(tests, long_tensors_may_have_more_elements_than_an_int_counts);
    }
}

static void add_cpu_tests(test_list *tests) {
    ADD_TEST(tests, few_rows_have_the_bits_that_they_have_among_many);
    ADD_TEST(tests, heads_that_are_cut_up_keep_their_bits);
    ADD_TEST(tests, heads_in_both_directions_keep_theirs);
    ADD_TEST(tests, work_that_is_taken_over_keeps_its_bits);
    PUSH(tests, (struct CMUnitTest){"avx2/work_that_is_taken_over_keeps_its_bits", .test_func = so_it_does_with_avx2});
}

int main(int argc, char **argv) {
    static const char *const cpu_tables[] = {"sse2", "avx2", "avx512", "auto"};
    on_cuda = argc > 1 && text_equal(argv[1], "cuda");
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    test_list tests = {0};
    ADD_TEST(&tests, rows_are_ordered_by_index_then_by_place);
    if (!getenv("FEW_SEEDS"))
        (on_cuda ? add_cuda_tests : add_cpu_tests)(&tests);
    VECTOR(kernel_case) cases = {0};
    for (const kernel_trial *kernel = kernel_trials; kernel->name; kernel++)
        for (size_t i = 0; i < (on_cuda ? 1 : COUNT(cpu_tables)); i++)
            PUSH(&cases, (kernel_case){kernel, .table = on_cuda ? "cuda" : cpu_tables[i]});
    EACH (each, &cases) {
        snprintf(each->name, sizeof each->name, "%s/%s", each->table, each->kernel->name);
        PUSH(&tests, on_cuda ? (struct CMUnitTest){each->kernel->name, cuda_kernel_matches_ref, .initial_state = each}
                             : (struct CMUnitTest){each->name, cpu_kernel_matches_ref, .initial_state = each});
    }
    const int failures = _cmocka_run_group_tests("kernels", tests.items, tests.count, NULL, NULL);
    free(tests.items);
    free(cases.items);
    return failures;
}
