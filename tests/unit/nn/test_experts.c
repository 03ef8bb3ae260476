/* The ops of a mixture of experts: values against the formula, and gradients against finite differences. */
#include "tests/unit/unit.h"

#include <math.h>

#include "base/random.h"
#include "nn/ops/experts.h"
#include "nn/store/weights.h"
#include "nn/tape/blocks.h"

enum { TOKENS = 5, WIDTH = 6, HIDDEN = 4, EXPERTS = 7, TOP_K = 2, RANK = 3, ELEMENTS = TOKENS * WIDTH };
enum { MOST_ELEMENTS = EXPERTS * 2 * HIDDEN * WIDTH };

typedef struct {
    bool like_gpt_oss, rescales, scales, lora, recomputed, keeps_results;
} setting;

typedef struct {
    parameter_store store;
    norm_layer norm;
    linear_layer router;
    routing_rule rule;
    expert_mlps mlps;
    block block;
    ragged_batch rows;
    tape tape;
    float input[ELEMENTS], input_grad[ELEMENTS], output[ELEMENTS];
} fixture;

static tensor *forward(tape *t, const void *weights, tensor *x) {
    const fixture *f = weights;
    tensor *normed = op_norm(t, x, &f->norm);
    const routing chosen = op_route(t, op_linear(t, normed, &f->router, NULL), &f->rule);
    return op_experts(t, consume(normed), &chosen, &f->mlps, x);
}

static parameter *add_parameter(fixture *f, bool adapts, int64_t rows, int64_t columns) {
    parameter *made = parameters_add(f->store.groups.items[adapts], columns);
    parameters_add_view(&f->store, made, rows, INIT_NORMAL, "%zu", f->store.views.count);
    return made;
}

static grouped_linear add_layer(fixture *f, setting how, int64_t outputs, int64_t inputs) {
    grouped_linear layer = {.transposed = how.like_gpt_oss, .lora_scale = 0.7F};
    layer.weight = how.like_gpt_oss ? add_parameter(f, false, EXPERTS * inputs, outputs)
                                    : add_parameter(f, false, EXPERTS * outputs, inputs);
    layer.bias = how.like_gpt_oss ? add_parameter(f, false, EXPERTS * outputs, 0) : NULL;
    layer.lora_a = how.lora ? add_parameter(f, true, EXPERTS * RANK, inputs) : NULL;
    layer.lora_b = how.lora ? add_parameter(f, true, outputs, RANK * EXPERTS) : NULL;
    return layer;
}

static fixture *fixture_new(setting how) {
    fixture *f = NEW(fixture);
    error err;
    assert_ok(device_open((device_settings){.table = "ref", .threads = 1}, &f->store.device, &err), &err);
    parameters_add_group(&f->store)->frozen = how.lora;
    parameters_add_group(&f->store)->frozen = !how.lora;
    f->norm = (norm_layer){.weight = add_parameter(f, false, WIDTH, 0), .epsilon = 0.1F};
    f->router.weight = add_parameter(f, false, EXPERTS, WIDTH);
    f->rule = (routing_rule){TOP_K, how.rescales, how.scales ? add_parameter(f, false, EXPERTS, 0) : NULL};
    f->mlps.gate_up = add_layer(f, how, 2 * HIDDEN, WIDTH);
    f->mlps.down = add_layer(f, how, WIDTH, HIDDEN);
    f->mlps.gate = how.like_gpt_oss ? GATE_CLAMPED : GATE_SWIGLU;
    f->mlps.clamp = (gate_clamp){.limit = 1, .sharpness = 1.702F};
    parameters_place(&f->store, (frozen_home){0});
    EACH (view, &f->store.views)
        weights_randomize(&f->store, view, 1, 0.7F);
    parameters_allocate_gradient(&f->store, NULL);
    f->block = (block){.forward = forward, .weights = f, .recomputed = how.recomputed};
    ragged_init(&f->rows, f->store.device, (ragged_capacity){.tokens = TOKENS + 2, .record_tokens = TOKENS});
    ragged_load_outline(&f->rows, f->store.device, (int32_t[]){0, TOKENS}, 1, NULL, 0);
    f->tape = (tape){.device = f->store.device, .rows = &f->rows, .recording = true, .gradient_scale = 4};
    f->tape.keeps_results = how.keeps_results;
    random_normals(random_key(0, "input"), 0, ELEMENTS, 1, f->input);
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

/* The loss is a fixed random mixture of the results. */
static double run(fixture *f) {
    tape *t = &f->tape;
    activation *gradient = NULL;
    tensor *x = blocks_enter(t, WIDTH, &gradient);
    const int64_t bytes = x->bytes;
    memcpy(x->data, f->input, sizeof f->input);
    tensor *out = blocks_run(&(block_list){.items = &f->block, .count = 1}, t, 0, 1, x);
    memcpy(f->output, out->data, sizeof f->output);
    float *mixture = (float *)tape_grad(t, out, &(bool){0});
    random_normals(random_key(0, "loss"), 0, ELEMENTS, 1, mixture);
    double loss = 0;
    for (int i = 0; i < ELEMENTS; i++) {
        loss += (double)mixture[i] * f->output[i];
        mixture[i] *= t->gradient_scale;
    }
    tape_unwind(t, 0);
    for (int i = 0; i < ELEMENTS; i++)
        f->input_grad[i] = ((const float *)gradient)[i] / t->gradient_scale;
    device_release(t->device, gradient, bytes);
    return loss;
}

enum { SETTINGS = 64 };

static setting setting_number(int number) {
    return (setting){number & 1, number & 2, number & 4, number & 8, number & 16, number & 32};
}

/* ---- The formula, with LoRA added to the weights as peft adds it ---- */

static double value(const parameter *of, int64_t row, int64_t column) {
    return ((const float *)parameter_values(of))[row * MAX(of->columns, 1) + column];
}

static void project(const grouped_linear *layer, int e, const double *x, int inputs, double *out, int outputs) {
    for (int o = 0; o < outputs; o++) {
        out[o] = layer->bias ? value(layer->bias, e * outputs + o, 0) : 0;
        for (int i = 0; i < inputs; i++) {
            double weight =
                layer->transposed ? value(layer->weight, e * inputs + i, o) : value(layer->weight, e * outputs + o, i);
            for (int r = 0; layer->lora_a && r < RANK; r++)
                weight += layer->lora_scale * value(layer->lora_b, o, r * EXPERTS + e) *
                          value(layer->lora_a, e * RANK + r, i);
            out[o] += weight * x[i];
        }
    }
}

static void run_expert(const expert_mlps *mlps, int e, const double *x, double *out) {
    double both[2 * HIDDEN], hidden[HIDDEN];
    project(&mlps->gate_up, e, x, WIDTH, both, 2 * HIDDEN);
    for (int i = 0; i < HIDDEN; i++) {
        const double capped = fmin(both[2 * i], 1), up = fmax(-1, fmin(both[2 * i + 1], 1));
        hidden[i] = mlps->gate == GATE_CLAMPED ? (up + 1) * capped / (1 + exp(-1.702 * capped))
                                               : both[HIDDEN + i] * both[i] / (1 + exp(-both[i]));
    }
    project(&mlps->down, e, hidden, HIDDEN, out, WIDTH);
}

/* Zero for the experts that are not chosen. */
static void weigh_experts(const fixture *f, const double *x, double *weights) {
    double terms[EXPERTS], sum = 0;
    for (int e = 0; e < EXPERTS; e++)
        project(&(grouped_linear){.weight = f->router.weight}, e, x, WIDTH, &terms[e], 1);
    for (int e = 0; e < EXPERTS; e++) {
        int higher = 0;
        for (int other = 0; other < EXPERTS; other++)
            higher += terms[other] > terms[e];
        weights[e] = higher < TOP_K ? exp(terms[e]) : 0;
        sum += f->rule.rescales ? weights[e] : exp(terms[e]);
    }
    for (int e = 0; e < EXPERTS; e++)
        weights[e] *= (f->rule.scales ? value(f->rule.scales, e, 0) : 1) / sum;
}

static void assert_token_follows_the_formula(const fixture *f, const float *input, const float *output) {
    double squares = 0, normed[WIDTH], weights[EXPERTS], results[EXPERTS][WIDTH];
    for (int i = 0; i < WIDTH; i++)
        squares += (double)input[i] * input[i];
    for (int i = 0; i < WIDTH; i++)
        normed[i] = input[i] / sqrt(squares / WIDTH + f->norm.epsilon) * value(f->norm.weight, i, 0);
    weigh_experts(f, normed, weights);
    for (int e = 0; e < EXPERTS; e++)
        run_expert(&f->mlps, e, normed, results[e]);
    for (int i = 0; i < WIDTH; i++) {
        double expected = input[i];
        for (int e = 0; e < EXPERTS; e++)
            expected += weights[e] * results[e][i];
        assert_true(fabs(output[i] - expected) <= 1e-5 * (1 + fabs(expected)));
    }
}

TEST(values_follow_the_formula) {
    for (int number = 0; number < SETTINGS; number++) {
        fixture *f = fixture_new(setting_number(number));
        run(f);
        for (int at = 0; at < ELEMENTS; at += WIDTH)
            assert_token_follows_the_formula(f, f->input + at, f->output + at);
        fixture_free(f);
    }
}

/* ---- Gradients ---- */

/* The slope is measured along a random direction, over too short a way for a choice to change. */
static void assert_slope(fixture *f, float *values, const float *gradient, int64_t count) {
    const float distance = 3e-4F;
    float start[MOST_ELEMENTS], direction[MOST_ELEMENTS];
    memcpy(start, values, (size_t)count * sizeof *start);
    random_normals(random_key(0, "direction"), 0, count, 1, direction);
    parameters_clear_gradient(&f->store);
    run(f);
    double slope = 0, measured = 0;
    for (int64_t i = 0; i < count; i++)
        slope += (double)gradient[i] * direction[i];
    for (int sign = -1; sign <= 1; sign += 2) {
        for (int64_t i = 0; i < count; i++)
            values[i] = start[i] + (float)sign * distance * direction[i];
        measured += sign * run(f) / (2 * distance);
    }
    memcpy(values, start, (size_t)count * sizeof *start);
    if (!(fabs(measured - slope) <= 3e-3 * (1 + fabs(slope))))
        print_error("the slope is %g, not %g\n", measured, slope);
    assert_true(fabs(measured - slope) <= 3e-3 * (1 + fabs(slope)));
}

TEST(gradients_match_finite_differences) {
    for (int number = 0; number < SETTINGS; number++) {
        fixture *f = fixture_new(setting_number(number));
        const int64_t resting = f->store.device->used_bytes;
        assert_slope(f, f->input, f->input_grad, ELEMENTS);
        EACH (view, &f->store.views)
            if (view_trains(view))
                assert_slope(f, (float *)parameter_values(view->owner), parameter_gradient(view->owner),
                             view_elements(view));
        assert_int_equal(f->store.device->used_bytes, resting);
        fixture_free(f);
    }
}

/* ---- The kernels' promises that a comparison with `ref` cannot show ---- */

TEST(nan_is_chosen_first_and_of_equals_the_first) {
    const float logits[] = {-0.0F, -INFINITY, 2, 0.0F, -NAN, 2, -1, INFINITY};
    const int32_t expected[] = {4, 7, 2, 5, 0, 3, 6, 1};
    int32_t lists[5][COUNT(logits) + 1];
    float weights[COUNT(logits)];
    device *on = NULL;
    error err;
    assert_ok(device_open((device_settings){.table = "auto", .threads = 1}, &on, &err), &err);
    LAUNCH(on, route, .groups = {1, COUNT(logits), COUNT(logits), lists[0], lists[1], lists[2], lists[3], lists[4]},
           .logits = (const activation *)logits, .weights = (activation *)weights);
    assert_memory_equal(lists[0], expected, sizeof expected);
    assert_true(isnan(weights[1]));
    device_free(on);
}

/* A lone row takes a way of its own on the CPU. */
TEST(a_row_has_the_same_bits_alone) {
    enum { ROWS = 7, N = 48, K = 560 };
    static float a[ROWS * K], b[N * K], bias[N], results[2][ROWS * N];
    random_normals(1, 0, COUNT(a), 1, a);
    random_normals(2, 0, COUNT(b), 1, b);
    random_normals(3, 0, COUNT(bias), 1, bias);
    device *on = NULL;
    error err;
    assert_ok(device_open((device_settings){.table = "auto", .threads = 1}, &on, &err), &err);
    for (int transposed = 0; transposed < 2; transposed++) {
        for (int alone = 0; alone < 2; alone++) {
            int32_t offsets[] = {0, alone ? 1 : ROWS};
            LAUNCH(on, grouped_matmul, .groups = {offsets[1], 1, 1, .offsets = offsets}, .n = N, .k = K,
                   .a.data = (const activation *)a, .b = b, .b_transposed = transposed, .b_type = DTYPE_F32,
                   .factor = 0.3F, .bias = bias, .out = (activation *)results[alone]);
        }
        assert_memory_equal(results[0], results[1], N * sizeof(float));
    }
    device_free(on);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_follow_the_formula),
        cmocka_unit_test(gradients_match_finite_differences),
        cmocka_unit_test(nan_is_chosen_first_and_of_equals_the_first),
        cmocka_unit_test(a_row_has_the_same_bits_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
