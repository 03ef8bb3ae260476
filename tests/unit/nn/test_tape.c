/* The tape and its ops on small graphs: gradients against finite differences, for any number of readers. */
#include "tests/unit/unit.h"

#include <math.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/random.h"
#include "nn/ops/ops.h"
#include "nn/store/weights.h"
#include "nn/tape/blocks.h"

enum { TOKENS = 5, WIDTH = 12, ELEMENTS = TOKENS * WIDTH, HEAD_WIDTH = 4 };

typedef struct {
    bool frozen, keeps_results, recomputed;
} setting;

typedef struct fixture fixture;
typedef tensor *graph(tape *t, const fixture *f, tensor *x);

struct fixture {
    graph *forward;
    parameter_store store;
    linear_layer first, second;
    norm_layer norm, head_norm, offset_norm;
    parameter *sinks;
    block blocks[3]; /* the graph, between two that carry a tensor past it */
    float angles[2][TOKENS * HEAD_WIDTH];
    rope_tables rope;
    ragged_batch rows;
    tape tape;
};

static const attention_layout layout = {
    .heads = 1, .kv_heads = 1, .head_width = HEAD_WIDTH, .scale = 0.5F, .score_cap = 3};

static tensor *block_forward_of_graph(tape *t, const void *weights, tensor *x) {
    const fixture *f = weights;
    return f->forward(t, f, x);
}

static tensor *carrying_forward(tape *t, const void *weights, tensor *x) {
    const fixture *f = weights;
    tensor *projected = op_linear(t, x, &f->second, NULL);
    blocks_carry(t, 1, op_columns(t, projected, 1, HEAD_WIDTH));
    return op_add(t, consume(projected), x);
}

static tensor *reading_forward(tape *t, const void *weights, tensor *x) {
    (void)weights;
    return op_join_columns(t, (column_range){x, 0, x->width}, (column_range){blocks_carried(t, 1), 1, 2});
}

static parameter *add_parameter(fixture *f, const char *name, int64_t rows, int64_t columns) {
    parameter *made = parameters_add(f->store.groups.items[0], columns);
    parameters_add_view(&f->store, made, rows, INIT_NORMAL, "%s", name);
    return made;
}

static fixture *fixture_new(graph *forward, setting how) {
    fixture *f = NEW(fixture);
    error err;
    assert_ok(device_open((device_settings){.table = "ref", .threads = 1}, &f->store.device, &err), &err);
    parameter_group *group = parameters_add_group(&f->store);
    f->first.weight = add_parameter(f, "first", WIDTH, WIDTH);
    f->second.weight = add_parameter(f, "second", WIDTH, WIDTH);
    f->norm = (norm_layer){.weight = add_parameter(f, "norm", WIDTH, 0), .epsilon = 0.1F};
    f->head_norm = (norm_layer){.weight = add_parameter(f, "head_norm", HEAD_WIDTH, 0), .epsilon = 0.1F};
    f->sinks = add_parameter(f, "sinks", 1, 0);
    f->offset_norm = (norm_layer){.weight = f->head_norm.weight, .epsilon = 0.1F, .offset = true};
    group->frozen = how.frozen;
    parameters_place(&f->store, (frozen_home){0});
    EACH (view, &f->store.views)
        weights_randomize(&f->store, view, 1, 0.4F);
    parameters_allocate_gradient(&f->store, NULL);
    for (size_t i = 0; i < COUNT(f->angles); i++)
        random_normals(random_key((int64_t)i, "rope"), 0, COUNT(f->angles[i]), 1, f->angles[i]);
    f->rope = (rope_tables){f->angles[0], HEAD_WIDTH, .query_table = f->angles[1]};
    f->forward = forward;
    block_forward *const forwards[] = {carrying_forward, block_forward_of_graph, reading_forward};
    for (size_t i = 0; i < COUNT(forwards); i++)
        f->blocks[i] = (block){.forward = forwards[i], .weights = f, .recomputed = how.recomputed};
    ragged_init(&f->rows, f->store.device, (ragged_capacity){.tokens = TOKENS, .record_tokens = TOKENS});
    ragged_load_outline(&f->rows, f->store.device, (int32_t[]){0, TOKENS}, 1, (uint32_t[]){1, 2, 3, 4, 5}, 0);
    f->tape = (tape){.device = f->store.device, .rows = &f->rows, .recording = true, .gradient_scale = 1};
    f->tape.keeps_results = how.keeps_results;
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

static tensor *reads_the_carried_tensor(tape *t, const fixture *f, tensor *x);

static tensor *run_blocks(fixture *f, tensor *x) {
    const bool carries = f->forward == reads_the_carried_tensor;
    return blocks_run(&(block_list){.items = f->blocks, .count = 3}, &f->tape, !carries, 2 + carries, x);
}

/* The loss is a fixed random mixture of the graph's results. */
static double run(fixture *f, const float *input, float *input_grad) {
    tape *t = &f->tape;
    activation *gradient = NULL;
    tensor *x = blocks_enter(t, WIDTH, &gradient);
    const int64_t bytes = x->bytes;
    memcpy(x->data, input, ELEMENTS * sizeof *input);
    tensor *out = run_blocks(f, x);
    float *mixture = (float *)tape_grad(t, out, &(bool){0});
    random_normals(random_key(0, "loss"), 0, out->rows * out->width, 1, mixture);
    double loss = 0;
    for (int64_t i = 0; i < out->rows * out->width; i++)
        loss += (double)mixture[i] * ((const float *)out->data)[i];
    tape_unwind(t, 0);
    memcpy(input_grad, gradient, ELEMENTS * sizeof *input_grad);
    device_release(t->device, gradient, bytes);
    return loss;
}

/* `values` is the input or a weight. The slope is measured along a random direction. */
static void assert_slope(fixture *f, const float *input, float *values, const float *gradient, int64_t count) {
    const float distance = 1e-3F;
    float start[WIDTH * WIDTH], direction[WIDTH * WIDTH], unused[ELEMENTS];
    memcpy(start, values, (size_t)count * sizeof *start);
    random_normals(random_key(0, "direction"), 0, count, 1, direction);
    double slope = 0, measured = 0;
    for (int64_t i = 0; i < count; i++)
        slope += (double)gradient[i] * direction[i];
    for (int sign = -1; sign <= 1; sign += 2) {
        for (int64_t i = 0; i < count; i++)
            values[i] = start[i] + (float)sign * distance * direction[i];
        measured += sign * run(f, input, unused) / (2 * distance);
    }
    memcpy(values, start, (size_t)count * sizeof *start);
    if (!(fabs(measured - slope) <= 3e-3 * (1 + fabs(slope))))
        print_error("the slope is %g, not %g\n", measured, slope);
    assert_true(fabs(measured - slope) <= 3e-3 * (1 + fabs(slope)));
}

static setting setting_number(int number) {
    return (setting){.frozen = number & 1, .keeps_results = number & 2, .recomputed = number & 4};
}

enum { SETTINGS = 8 };

static void assert_gradients_match(graph *forward) {
    for (int number = 0; number < SETTINGS; number++) {
        fixture *f = fixture_new(forward, setting_number(number));
        const int64_t resting = f->store.device->used_bytes;
        float input[ELEMENTS], input_grad[ELEMENTS];
        random_normals(random_key(0, "input"), 0, ELEMENTS, 1, input);
        run(f, input, input_grad);
        assert_slope(f, input, input, input_grad, ELEMENTS);
        EACH (view, &f->store.views) {
            if (!view_trains(view))
                continue;
            parameters_clear_gradient(&f->store);
            run(f, input, input_grad);
            assert_slope(f, input, (float *)parameter_values(view->owner), parameter_gradient(view->owner),
                         view_elements(view));
        }
        assert_int_equal(f->store.device->used_bytes, resting);
        fixture_free(f);
    }
}

#define GRAPH(name) static tensor *name(tape *t, const fixture *f __attribute__((unused)), tensor *x)

GRAPH(arithmetic) {
    tensor *a = op_linear(t, x, &f->first, NULL), *b = op_scale(t, x, -1.5F);
    tensor *product = op_multiply(t, a, b);
    tensor *sum = op_add(t, op_scale_add(t, a, 0.7F, x), op_scale_add(t, b, 2, a));
    return op_add(t, consume(product), consume(sum));
}

GRAPH(one_tensor_on_both_sides) {
    x = op_add(t, consume(x), x);
    return op_multiply(t, consume(x), x);
}

/* As a router and its experts do. */
GRAPH(two_layers_read_a_norm) {
    tensor *normed = op_norm(t, x, &f->norm);
    tensor *first = op_linear(t, normed, &f->first, NULL);
    return op_multiply(t, first, op_linear(t, consume(normed), &f->second, NULL));
}

/* Each last reader would like to destroy values that an earlier reader needs in backward. */
GRAPH(consumed_after_being_saved) {
    tensor *square = op_multiply(t, x, x);
    tensor *gated = op_gate(t, consume(x), GATE_GELU);
    tensor *projected = op_linear(t, gated, &f->first, square);
    tensor *scaled = op_scale(t, consume(gated), 0.5F);
    tensor *product = op_multiply(t, projected, scaled);
    return op_linear(t, consume(projected), &f->second, op_add(t, consume(scaled), product));
}

GRAPH(gates_leave_their_input) {
    tensor *sum = op_add(t, op_gate(t, x, GATE_GELU), x);
    return op_multiply(t, op_gate(t, x, GATE_SWIGLU), op_gate(t, sum, GATE_SWIGLU));
}

GRAPH(attention_ops_leave_their_input) {
    tensor *rotated = op_rope(t, x, &layout, &f->rope);
    tensor *normed = op_head_norm(t, x, &layout, &f->head_norm, &f->head_norm, NULL);
    tensor *dropped = op_dropout(t, x, (dropout_site){.rate = 0.3F}, normed);
    tensor *kept = op_dropout(t, x, (dropout_site){.rate = 0}, NULL);
    tensor *shifted = op_add_rows(t, x, f->first.weight, 0, &t->rows->positions);
    tensor *sum = op_add(t, op_add(t, rotated, dropped), op_multiply(t, kept, shifted));
    return op_scale(t, consume(op_attention(t, consume(sum), &layout, f->sinks, (dropout_site){0})), 2);
}

GRAPH(overlapping_columns) {
    tensor *joined = op_join_columns(t, (column_range){x, 0, WIDTH - 3}, (column_range){x, 2, 3});
    return op_multiply(t, joined, op_linear(t, x, &f->first, NULL));
}

GRAPH(reads_the_carried_tensor) {
    tensor *carried = op_gate(t, blocks_carried(t, 1), GATE_GELU);
    return op_join_columns(t, (column_range){consume(carried), 0, HEAD_WIDTH},
                           (column_range){x, 0, WIDTH - HEAD_WIDTH});
}

/* The linear layer may make its input again, from both of the gate's. */
GRAPH(gates_of_two_tensors) {
    tensor *up = op_linear(t, x, &f->first, NULL);
    tensor *gated = op_gate_apart(t, x, up, GATE_SIGMOID);
    tensor *projected = op_linear(t, consume(gated), &f->second, NULL);
    return op_gate_apart(t, consume(projected), consume(up), GATE_GEGLU);
}

GRAPH(norms_of_each_kind) {
    static const norm_layer weightless = {.epsilon = 0.1F};
    tensor *heads = op_head_norm(t, x, &layout, &f->offset_norm, NULL, &weightless);
    tensor *runs = op_linear(t, consume(op_norm(t, heads, &f->offset_norm)), &f->first, NULL);
    tensor *sum = op_norm_add(t, consume(runs), &f->norm, x);
    return op_norm_add(t, sum, &weightless, sum);
}

/* Attention may make its input again, through RoPE and the norm. */
GRAPH(attention_after_a_head_norm) {
    tensor *normed = op_head_norm(t, x, &layout, &f->head_norm, &f->offset_norm, NULL);
    tensor *rotated = op_rope(t, consume(normed), &layout, &f->rope);
    return op_attention(t, consume(rotated), &layout, NULL, (dropout_site){0});
}

/* The norm and the linear layer that read `middle` may both make it again. */
GRAPH(norms_around_two_branches) {
    tensor *branch = op_linear(t, consume(op_norm(t, x, &f->norm)), &f->first, NULL);
    tensor *middle = op_norm_add(t, consume(branch), &f->norm, x);
    tensor *other = op_linear(t, middle, &f->first, NULL);
    branch = op_linear(t, consume(op_norm(t, middle, &f->norm)), &f->second, other);
    return op_norm_add(t, consume(branch), &f->norm, consume(middle));
}

GRAPH(a_result_is_unused) {
    tensor *out = op_linear(t, x, &f->first, NULL);
    op_norm(t, out, &f->norm);
    return out;
}

TEST(gradients_match_finite_differences) {
    graph *const graphs[] = {arithmetic,
                             one_tensor_on_both_sides,
                             two_layers_read_a_norm,
                             consumed_after_being_saved,
                             gates_leave_their_input,
                             gates_of_two_tensors,
                             norms_of_each_kind,
                             norms_around_two_branches,
                             attention_after_a_head_norm,
                             attention_ops_leave_their_input,
                             overlapping_columns,
                             a_result_is_unused};
    for (size_t i = 0; i < COUNT(graphs); i++)
        assert_gradients_match(graphs[i]);
}

TEST(a_carried_tensor_outlives_its_block) {
    assert_gradients_match(reads_the_carried_tensor);
    fixture *f = fixture_new(reads_the_carried_tensor, (setting){0});
    const int64_t resting = f->store.device->used_bytes;
    float results[2][TOKENS * (WIDTH + 2)];
    for (int records = 0; records < 2; records++) {
        f->tape.recording = records;
        tensor *x = tape_tensor(&f->tape, TOKENS, WIDTH);
        random_normals(random_key(0, "input"), 0, ELEMENTS, 1, (float *)x->data);
        memcpy(results[records], run_blocks(f, x)->data, sizeof *results);
        records ? tape_unwind(&f->tape, 0) : tape_forget(&f->tape, NULL);
        assert_int_equal(f->store.device->used_bytes, resting);
    }
    assert_memory_equal(results[0], results[1], sizeof *results);
    fixture_free(f);
}

/* Finite differences would also agree with a forward pass that had changed its input. */
GRAPH(check_values) {
    float before[ELEMENTS];
    memcpy(before, x->data, sizeof before);
    attention_ops_leave_their_input(t, f, x);
    tensor *scaled = op_scale(t, x, 3);
    const activation *place = scaled->data;
    tensor *sum = op_add(t, x, consume(scaled));
    assert_ptr_equal(sum->data, place);
    tensor *out = op_multiply(t, sum, x);
    assert_memory_equal(before, x->data, sizeof before);
    for (int i = 0; i < ELEMENTS; i++)
        assert_true(((const float *)out->data)[i] == (before[i] + 3 * before[i]) * before[i]);
    return out;
}

TEST(only_a_consumed_input_is_overwritten) {
    assert_gradients_match(check_values);
}

GRAPH(read_after_consume) {
    tensor *normed = op_norm(t, x, &f->norm);
    tensor *first = op_linear(t, consume(normed), &f->first, NULL);
    return op_add(t, first, normed);
}

/* Also where the values happen to be there still. */
TEST(a_reader_after_the_last_is_named) {
    for (int number = 0; number < SETTINGS; number++) {
        fixture *f = fixture_new(read_after_consume, setting_number(number));
        int ends[2], status;
        assert_int_equal(pipe(ends), 0);
        const pid_t child = fork();
        if (child == 0) {
            float input[ELEMENTS] = {0};
            setrlimit(RLIMIT_CORE, &(struct rlimit){0});
            signal(SIGABRT, SIG_DFL);
            dup2(ends[1], STDERR_FILENO);
            run(f, input, input);
            _exit(0);
        }
        close(ends[1]);
        assert_true(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
        char said[1024] = "";
        assert_true(read(ends[0], said, sizeof said - 1) > 0);
        assert_true(strstr(said, "consume() at ") && strstr(said, "test_tape.c:") && strstr(said, "op_add reads"));
        close(ends[0]);
        fixture_free(f);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gradients_match_finite_differences),
        cmocka_unit_test(a_carried_tensor_outlives_its_block),
        cmocka_unit_test(only_a_consumed_input_is_overwritten),
        cmocka_unit_test(a_reader_after_the_last_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
