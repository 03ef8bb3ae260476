/* The gated delta rule's op. The kernels' trials hold every table to `ref`; this holds `ref` to its own slopes. */
#include "tests/unit/unit.h"

#include <math.h>

#include "base/random.h"
#include "nn/ops/delta_rule.h"
#include "nn/tape/blocks.h"

enum { KEY_HEADS = 2, HEADS = 4, KEY_WIDTH = 3, VALUE_WIDTH = 2, MOST_TOKENS = 110 };
enum { QKV_WIDTH = 2 * KEY_HEADS * KEY_WIDTH + HEADS * VALUE_WIDTH, OUT_WIDTH = HEADS * VALUE_WIDTH };

typedef struct {
    parameter_store store;
    delta_rule_layer layer;
    ragged_batch rows;
    tape tape;
    float qkv[MOST_TOKENS * QKV_WIDTH], qkv_grad[MOST_TOKENS * QKV_WIDTH];
    float ab[MOST_TOKENS * 2 * HEADS], ab_grad[MOST_TOKENS * 2 * HEADS];
    float out[MOST_TOKENS * OUT_WIDTH], out_grad[MOST_TOKENS * OUT_WIDTH];
} fixture;

static parameter *add_parameter(fixture *f, const char *name) {
    parameter *made = parameters_add(f->store.groups.items[0], 0);
    parameters_add_view(&f->store, made, HEADS, INIT_NORMAL, "%s", name);
    return made;
}

static fixture *fixture_new(const char *table) {
    fixture *f = NEW(fixture);
    error err;
    assert_ok(device_open((device_settings){.table = table, .threads = 1}, &f->store.device, &err), &err);
    parameters_add_group(&f->store);
    f->layer.layout = (delta_layout){KEY_HEADS, HEADS, KEY_WIDTH, VALUE_WIDTH};
    f->layer.a_log = add_parameter(f, "a_log");
    f->layer.dt_bias = add_parameter(f, "dt_bias");
    parameters_place(&f->store, (frozen_home){0});
    memcpy((float *)parameter_values(f->layer.a_log), (float[HEADS]){-4, -1, 0, 1.5F}, HEADS * sizeof(float));
    memcpy((float *)parameter_values(f->layer.dt_bias), (float[HEADS]){0.5F, -1, 1, -2}, HEADS * sizeof(float));
    parameters_allocate_gradient(&f->store, NULL);
    ragged_init(&f->rows, f->store.device, (ragged_capacity){.tokens = MOST_TOKENS, .record_tokens = MOST_TOKENS});
    f->tape = (tape){.device = f->store.device, .rows = &f->rows, .recording = true, .gradient_scale = 1};
    random_normals(random_key(0, "qkv"), 0, COUNT(f->qkv), 1, f->qkv);
    random_normals(random_key(0, "ab"), 0, COUNT(f->ab), 1, f->ab);
    random_normals(random_key(0, "loss"), 0, COUNT(f->out_grad), 1, f->out_grad);
    return f;
}

static void fixture_free(fixture *f) {
    device *on = f->store.device;
    tape_free(&f->tape);
    ragged_free(&f->rows);
    parameters_free(&f->store);
    device_free(on);
    free(f);
}

static void copy_rows(void *to, const void *from, const tensor *like) {
    memcpy(to, from, (size_t)(like->rows * like->width) * sizeof(float));
}

static void take_gradient(fixture *f, float *to, activation *gradient, const tensor *like) {
    copy_rows(to, gradient, like);
    device_release(f->store.device, gradient, like->bytes);
}

/* The loaded rows, over the fixture's tokens from `first` on. The loss is the results times `out_grad`. */
static double run(fixture *f, int64_t first) {
    tape *t = &f->tape;
    activation *qkv_grad = NULL, *ab_grad = NULL;
    tensor *qkv = blocks_enter(t, QKV_WIDTH, &qkv_grad), *ab = blocks_enter(t, 2 * HEADS, &ab_grad);
    const tensor like_qkv = *qkv, like_ab = *ab;
    copy_rows(qkv->data, f->qkv + first * QKV_WIDTH, qkv);
    copy_rows(ab->data, f->ab + first * 2 * HEADS, ab);
    tensor *out = op_delta_rule(t, consume(qkv), consume(ab), &f->layer);
    copy_rows(f->out + first * OUT_WIDTH, out->data, out);
    double loss = 0;
    for (int64_t i = first * OUT_WIDTH; i < (first + out->rows) * OUT_WIDTH; i++)
        loss += (double)f->out[i] * f->out_grad[i];
    if (!t->recording) {
        tape_forget(t, NULL);
        return loss;
    }
    copy_rows(tape_grad(t, out, &(bool){0}), f->out_grad + first * OUT_WIDTH, out);
    tape_unwind(t, 0);
    take_gradient(f, f->qkv_grad + first * QKV_WIDTH, qkv_grad, &like_qkv);
    take_gradient(f, f->ab_grad + first * 2 * HEADS, ab_grad, &like_ab);
    return loss;
}

static void load_records(fixture *f, const int32_t *offsets, int64_t records) {
    ragged_load_outline(&f->rows, f->store.device, offsets, records, NULL, 0);
}

static void assert_slopes(fixture *f, float *values, const float *gradient, int64_t count) {
    const float distance = 4e-3F;
    for (int64_t i = 0; i < count; i++) {
        const float start = values[i];
        values[i] = start + distance;
        const double above = run(f, 0);
        values[i] = start - distance;
        const double measured = (above - run(f, 0)) / (2 * distance);
        values[i] = start;
        assert_true(fabs(measured - gradient[i]) <= 2e-4 * (1 + fabs(measured)));
    }
}

TEST(every_gradient_matches_finite_differences) {
    enum { TOKENS = 12 };
    fixture *f = fixture_new("ref");
    load_records(f, (int32_t[]){0, 7, 8, TOKENS}, 3);
    const int64_t resting = f->store.device->used_bytes;
    run(f, 0);
    f->tape.recording = false;
    assert_slopes(f, f->qkv, f->qkv_grad, TOKENS * QKV_WIDTH);
    assert_slopes(f, f->ab, f->ab_grad, TOKENS * 2 * HEADS);
    EACH (view, &f->store.views)
        assert_slopes(f, (float *)parameter_values(view->owner), parameter_gradient(view->owner), HEADS);
    assert_int_equal(f->store.device->used_bytes, resting);
    fixture_free(f);
}

static const char *const tables[] = {"ref", "auto"};

TEST(a_packed_record_has_the_bits_of_one_alone) {
    const int32_t offsets[] = {0, 53, 54, MOST_TOKENS};
    for (size_t i = 0; i < COUNT(tables); i++) {
        fixture *packed = fixture_new(tables[i]), *alone = fixture_new(tables[i]);
        load_records(packed, offsets, COUNT(offsets) - 1);
        run(packed, 0);
        for (size_t record = 0; record + 1 < COUNT(offsets); record++) {
            load_records(alone, (int32_t[]){0, offsets[record + 1] - offsets[record]}, 1);
            run(alone, offsets[record]);
        }
        assert_memory_equal(packed->out, alone->out, sizeof alone->out);
        assert_memory_equal(packed->qkv_grad, alone->qkv_grad, sizeof alone->qkv_grad);
        assert_memory_equal(packed->ab_grad, alone->ab_grad, sizeof alone->ab_grad);
        fixture_free(alone);
        fixture_free(packed);
    }
}

/* A state for each record or token would be 16,384 floats a head. */
TEST(the_workspace_is_linear_in_the_tokens_whatever_the_records) {
    static const char *const sized[] = {"auto", "cuda"};
    for (size_t i = 0; i < COUNT(sized); i++) {
        device *on = device_open_counting((device_settings){sized[i], 64, .precision = precision_of(PRECISION_BF16)});
        for (int64_t tokens = 1 << 10; tokens <= 1 << 18; tokens *= 16) {
            const delta_shape largest = {{16, 32, 128, 128}, tokens, tokens, .longest_record = tokens};
            assert_true(on->kernels.delta_workspace_floats(on, &largest, true) <= 700 * 32 * tokens);
        }
        device_free(on);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_gradient_matches_finite_differences),
        cmocka_unit_test(a_packed_record_has_the_bits_of_one_alone),
        cmocka_unit_test(the_workspace_is_linear_in_the_tokens_whatever_the_records),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
