/* Every kernel of every table against `ref`, at sizes around the vectors and tiles. Outputs start as NaN, workspaces
 * too, and every array is followed by a guard. */
#include "unit.h"

#include <math.h>

#include "base/random.h"
#include "compute/device.h"

enum { GUARD_FLOATS = 16 };
static const float guard = 12345;

typedef struct {
    float *data;
    int64_t count;
    bool compared;
} array;

/* One run of one kernel on one device. The same seed gives every device the same inputs. */
typedef struct {
    device *on;
    uint64_t seed;
    int64_t a, b, c; /* sizes */
    VECTOR(array) arrays;
} trial;

static float *make(trial *t, int64_t count, float deviation, bool compared) {
    float *data = NEW_ARRAY(float, count + GUARD_FLOATS);
    random_normals(random_bits(t->seed, t->arrays.count), 0, count, deviation, data);
    for (int i = 0; i < GUARD_FLOATS; i++)
        data[count + i] = guard;
    PUSH(&t->arrays, (array){data, count, compared});
    return data;
}

#define input(t, count) make(t, count, 1, true) /* it must not change, unless the kernel adds to it */
#define output(t, count) make(t, count, NAN, true)
#define scratch(t, count) make(t, count, NAN, false)

static int64_t pick(const trial *t, uint64_t site, int64_t count) {
    return (int64_t)(random_bits(~t->seed, site) % (uint64_t)count);
}

static int32_t *indices(trial *t, int64_t count, int64_t below) {
    int32_t *list = (int32_t *)scratch(t, count);
    for (int64_t i = 0; i < count; i++)
        list[i] = (int32_t)pick(t, (uint64_t)i + 100, below);
    return list;
}

static void try_matmul(trial *t) {
    int64_t m = t->a, n = t->b, k = t->c, a_stride = MAX(m, k) + 3, b_stride = MAX(n, k) + 1;
    bool a_transposed = pick(t, 0, 2), b_transposed = pick(t, 1, 2);
    const float *a =
        make(t, ((a_transposed ? k : m) - 1) * a_stride + (a_transposed ? m : k), 1 / sqrtf((float)k), true);
    const float *b = input(t, ((b_transposed ? n : k) - 1) * b_stride + (b_transposed ? k : n));
    int64_t adds = pick(t, 2, 3);
    float *out = adds == 1 ? input(t, m * n) : output(t, m * n);
    const float *addend = adds == 0   ? NULL
                          : adds == 1 ? out
                                      : input(t, m * n),
                *bias = pick(t, 3, 2) ? input(t, n) : NULL;
    LAUNCH(t->on, matmul, m, n, k, {a, a_stride, a_transposed}, {b, b_stride, b_transposed}, out, addend, bias);
}

static void try_column_sum(trial *t) {
    const float *x = make(t, t->a * t->b, 0.1F, true);
    LAUNCH(t->on, column_sum, t->a, t->b, x, input(t, t->b));
}

static void try_add(trial *t) {
    const float *a = input(t, t->a * t->b), *b = input(t, t->a * t->b);
    LAUNCH(t->on, add, t->a * t->b, a, b, output(t, t->a * t->b));
}

static void try_copy_columns(trial *t) {
    const float *x = input(t, t->a * (t->b + 2));
    LAUNCH(t->on, copy_columns, t->a, t->b, t->b + 2, x, input(t, t->a * (t->b + 2)));
}

static void try_gather_rows(trial *t) {
    const int32_t *index = indices(t, t->a, t->c);
    const float *table = input(t, t->c * t->b);
    LAUNCH(t->on, gather_rows, t->a, t->b, index, table, output(t, t->a * t->b));
}

static void try_scatter_rows(trial *t) {
    const int32_t *index = indices(t, t->a, t->c);
    const float *x = input(t, t->a * t->b);
    LAUNCH(t->on, scatter_rows, t->a, t->b, index, pick(t, 0, 2) ? index[0] : -1, x, input(t, t->c * t->b));
}

static rmsnorm_args run_rmsnorm(trial *t) {
    int64_t groups = 1 + pick(t, 0, 3), stride = groups * t->b + pick(t, 1, 2);
    rmsnorm_args args = {{t->a, groups, t->b, stride}, .epsilon = 0.1F};
    args.x = input(t, t->a * stride);
    args.weight = input(t, t->b);
    args.out = input(t, t->a * stride); /* what lies between the runs must stay */
    args.inverse_rms = output(t, t->a * groups);
    t->on->kernels.rmsnorm(t->on, &args);
    return args;
}

static void try_rmsnorm(trial *t) {
    run_rmsnorm(t);
}

static void try_rmsnorm_grad(trial *t) {
    rmsnorm_args forward = run_rmsnorm(t);
    const float *out_grad = make(t, t->a * forward.shape.stride, 0.1F, true);
    float *x_grad = input(t, t->a * forward.shape.stride), *weight_grad = input(t, t->b);
    LAUNCH(t->on, rmsnorm_grad, forward.shape, forward.x, forward.weight, forward.inverse_rms, out_grad, x_grad,
           pick(t, 2, 2), weight_grad, scratch(t, SUM_PARTS * t->b));
}

static void try_rope(trial *t) {
    int64_t width = 2 * t->b, stride = 3 * width + 5;
    const int32_t *positions = indices(t, t->a, t->c);
    const float *table = input(t, t->c * width);
    LAUNCH(t->on, rope, t->a, 3, width, stride, positions, table, pick(t, 0, 2), input(t, t->a * stride));
}

static attention_args run_attention(trial *t) {
    static const int64_t widths[] = {2, 6, 16, 20, 64}, windows[] = {0, 0, 1, 5, 17, 48, 60};
    int32_t *offsets = (int32_t *)scratch(t, 4), first = (int32_t)MIN(t->a, 150), second = (int32_t)MIN(t->b, 100);
    memcpy(offsets, (int32_t[]){0, first, first + 1, first + 1 + second}, 4 * sizeof *offsets);
    int64_t kv_heads = 1 + pick(t, 0, 2);
    attention_shape shape = {offsets[3],
                             3,
                             MAX(first, second),
                             kv_heads * (1 + pick(t, 1, 3)),
                             kv_heads,
                             widths[pick(t, 2, COUNT(widths))],
                             windows[pick(t, 3, COUNT(windows))]};
    attention_args args = {shape, .offsets = offsets};
    args.qkv = input(t, shape.tokens * attention_qkv_width(&shape));
    args.out = output(t, shape.tokens * shape.heads * shape.head_width);
    args.log_sum = output(t, shape.tokens * shape.heads);
    args.workspace = scratch(t, t->on->kernels.attention_workspace_floats(t->on, &shape, false));
    t->on->kernels.attention(t->on, &args);
    return args;
}

static void try_attention(trial *t) {
    run_attention(t);
}

static void try_attention_grad(trial *t) {
    attention_args forward = run_attention(t);
    const attention_shape *shape = &forward.shape;
    const float *out_grad = input(t, shape->tokens * shape->heads * shape->head_width);
    float *qkv_grad = output(t, shape->tokens * attention_qkv_width(shape));
    LAUNCH(t->on, attention_grad, *shape, forward.offsets, forward.qkv, forward.out, forward.log_sum, out_grad,
           qkv_grad, scratch(t, t->on->kernels.attention_workspace_floats(t->on, shape, true)));
}

static void try_swiglu(trial *t) {
    const float *x = make(t, 2 * t->a * t->b, pick(t, 0, 2) ? 1 : 60, true);
    LAUNCH(t->on, swiglu, t->a, t->b, x, output(t, t->a * t->b));
}

static void try_swiglu_grad(trial *t) {
    float *x = make(t, 2 * t->a * t->b, 3, true);
    const float *out_grad = input(t, t->a * t->b);
    LAUNCH(t->on, swiglu_grad, t->a, t->b, x, out_grad, pick(t, 0, 2) ? x : output(t, 2 * t->a * t->b));
}

static softmax_exp_args run_softmax_exp(trial *t) {
    softmax_exp_args args = {t->a, t->b * 5, .labels = indices(t, t->a, t->b * 5)};
    args.logits = make(t, args.rows * args.width, pick(t, 0, 2) ? 2 : 200, true);
    args.statistics = (softmax_statistics *)output(t, 3 * t->a);
    t->on->kernels.softmax_exp(t->on, &args);
    return args;
}

static void try_softmax_exp(trial *t) {
    run_softmax_exp(t);
}

static void try_cross_entropy(trial *t) {
    softmax_exp_args first = run_softmax_exp(t);
    double loss = 3;
    LAUNCH(t->on, cross_entropy, first.rows, first.width, first.labels, first.statistics, first.logits, pick(t, 1, 2),
           &loss);
    *output(t, 1) = (float)loss;
}

static void try_square_sum(trial *t) {
    double sum = 3;
    LAUNCH(t->on, square_sum, t->a * t->b * 3, input(t, t->a * t->b * 3), &sum);
    *output(t, 1) = (float)sum;
}

static update_operands make_operands(trial *t) {
    update_operands on = {.count = t->a * t->b, .gradient_scale = 0.37F};
    float *gradient = make(t, on.count, pick(t, 0, 2) ? 1 : 1e-21F, true); /* whose squares are subnormal */
    on.weights = input(t, on.count);
    on.gradient = gradient;
    on.cleared = pick(t, 1, 2) ? gradient : output(t, on.count);
    return on;
}

static void try_adamw(trial *t) {
    update_operands on = make_operands(t);
    float *mean = input(t, on.count), *variance = input(t, on.count);
    for (int64_t i = 0; i < on.count; i++)
        variance[i] = fmaxf(variance[i], 0);
    LAUNCH(t->on, adamw, on, mean, variance, 0.999F, 0.9F, 0.1F, 0.95F, 0.05F, 0.013F, 1.7F, 1e-8F);
}

static void try_sgd(trial *t) {
    update_operands on = make_operands(t);
    LAUNCH(t->on, sgd, on, pick(t, 2, 3) ? input(t, on.count) : NULL, 0.03F, 0.01F, 0.9F, pick(t, 3, 2));
}

static void try_hash_sum(trial *t) {
    int64_t count = t->a * t->b, cut = t->on->threads > 1 ? count / 3 : 0; /* the parts must add up to the whole */
    const float *x = input(t, count);
    uint64_t sum = 0;
    LAUNCH(t->on, hash_sum, 0, cut, 7, x, &sum);
    LAUNCH(t->on, hash_sum, cut, count - cut, 7, x + cut, &sum);
    memcpy(output(t, 2), &sum, sizeof sum);
}

typedef struct {
    const char *name;
    void (*attempt)(trial *);
} kernel_test;

/* A kernel without a try_ function does not compile. */
#define LISTED(name) {#name, try_##name},
static const kernel_test kernel_tests[] = {KERNELS(LISTED)};

static trial run_trial(const kernel_test *test, device *on, uint64_t seed) {
    static const int64_t sizes[] = {1, 2, 5, 6, 7, 15, 16, 17, 47, 48, 49, 97, 145, 293};
    trial t = {on, .seed = seed};
    t.a = sizes[seed % COUNT(sizes)];
    t.b = sizes[pick(&t, 50, COUNT(sizes))];
    t.c = sizes[pick(&t, 51, COUNT(sizes))];
    if (seed == 0) /* several blocks in every direction */
        t.a = 101, t.b = 613, t.c = 601;
    test->attempt(&t);
    EACH (each, &t.arrays)
        for (int i = 0; i < GUARD_FLOATS; i++)
            assert_true(each->data[each->count + i] == guard);
    return t;
}

static void trial_free(trial *t) {
    EACH (each, &t->arrays)
        free(each->data);
    free(t->arrays.items);
}

/* A tolerance of 0 asks for the same bits. */
static void compare(const kernel_test *test, const trial *got, const trial *expected, float tolerance) {
    for (size_t which = 0; which < expected->arrays.count; which++) {
        const array *have = &got->arrays.items[which], *want = &expected->arrays.items[which];
        if (want->compared && tolerance == 0)
            assert_memory_equal(have->data, want->data, (size_t)want->count * sizeof(float));
        for (int64_t i = 0; want->compared && tolerance > 0 && i < want->count; i++)
            if (!(fabsf(have->data[i] - want->data[i]) <= tolerance * (1 + fabsf(want->data[i])))) {
                print_error("%s %s, seed %d, array %zu[%d]: %g, not %g\n", got->on->table_name, test->name,
                            (int)got->seed, which, (int)i, have->data[i], want->data[i]);
                _fail(__FILE__, __LINE__);
            }
    }
}

static void check_table(const kernel_test *test, const char *table, const trial *expected) {
    bool exact = strstr("adamw sgd hash_sum add copy_columns gather_rows scatter_rows", test->name) != NULL;
    device *single, *several;
    error err;
    if (!device_open(table, 1, &single, &err))
        return; /* not on this processor */
    assert_ok(device_open(table, 3, &several, &err), &err);
    trial alone = run_trial(test, single, expected->seed), together = run_trial(test, several, expected->seed);
    compare(test, &together, expected, exact ? 0 : 1e-5F);
    compare(test, &alone, &together, text_equal(table, "onednn") ? 1e-5F : 0);
    trial_free(&alone);
    trial_free(&together);
    device_free(single);
    device_free(several);
}

static void kernel_matches_ref(void **state) {
    const kernel_test *test = *state;
    bool is_matmul = text_equal(test->name, "matmul");
    device *ref;
    error err;
    assert_ok(device_open("ref", 1, &ref, &err), &err);
    for (uint64_t seed = 0; seed < (is_matmul ? 280 : 56); seed++) {
        trial expected = run_trial(test, ref, seed);
        check_table(test, "sse2", &expected);
        check_table(test, "avx2", &expected);
        if (is_matmul)
            check_table(test, "onednn", &expected);
        trial_free(&expected);
    }
    device_free(ref);
}

int main(void) {
    struct CMUnitTest tests[COUNT(kernel_tests)];
    for (size_t i = 0; i < COUNT(kernel_tests); i++)
        tests[i] =
            (struct CMUnitTest){kernel_tests[i].name, kernel_matches_ref, .initial_state = (void *)&kernel_tests[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
