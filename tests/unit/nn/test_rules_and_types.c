/* The optimizer and the weight type of tests/recipes, each added by one line and used through the parameter store. */
#include "tests/unit/unit.h"

#include <math.h>

#include "nn/optim/optimizer.h"
#include "nn/optim/square_root_rule.h"
#include "nn/store/weights.h"

/* These tables are linked in place of the library's own. */
extern const optimizer_rule normalized_rule;
extern const dtype_traits q8_traits;
#define RULE_ROW(rule) &rule,
#define TYPE_ROW(constant, traits) &traits,
const optimizer_rule *const optimizer_rules[] = {OPTIMIZER_RULES(RULE_ROW) & normalized_rule, NULL};
const dtype_traits *const dtype_table[] = {DTYPES(TYPE_ROW) & q8_traits, NULL};
static const dtype DTYPE_Q8 = DTYPE_COUNT;

enum { WIDTH = 64, ROWS = 5, MOST = ROWS * WIDTH };
enum { EMBEDDING, QUERY, KEY, NORM, ODD, VIEWS };

static device *open_device(precision_kind precision) {
    device *on;
    error err;
    assert_ok(device_open((device_settings){"ref", .threads = 1, .precision = precision_of(precision)}, &on, &err),
              &err);
    return on;
}

/* QUERY and KEY are views of one parameter. ODD is a matrix whose rows are not whole blocks. */
static parameter_store store_new(precision_kind precision, offload_level offload, const frozen_home *frozen) {
    parameter_store store = {.device = open_device(precision)};
    parameter_group *group = parameters_add_group(&store), *other = parameters_add_group(&store);
    group->frozen = other->frozen = frozen != NULL;
    group->offload = offload;
    parameter *table = parameters_add(group, WIDTH), *fused = parameters_add(group, WIDTH);
    table->role = ROLE_EMBEDDING;
    parameters_add_view(&store, table, ROWS, INIT_NORMAL, "embedding");
    parameters_add_view(&store, fused, ROWS, INIT_NORMAL, "query");
    parameters_add_view(&store, fused, 3, INIT_NORMAL, "key");
    parameters_add_view(&store, parameters_add(group, 0), WIDTH, INIT_NORMAL, "norm");
    parameters_add_view(&store, parameters_add(other, 7), 3, INIT_NORMAL, "odd");
    parameters_place(&store, frozen ? *frozen : (frozen_home){0});
    EACH (view, &store.views)
        weights_randomize(&store, view, 1, 1);
    return store;
}

static void store_free(parameter_store *store) {
    parameters_free(store);
    device_free(store->device);
}

static void fetch(const parameter_store *store, int view, state_slot which, void *out) {
    view_fetch(store, STREAM_MAIN, &store->views.items[view], which, 0, view_elements(&store->views.items[view]), out);
}

static optimizer_settings settings_of(const char *keys) {
    optimizer_settings settings = {0};
    text_list words = text_split(path_format("--weight_decay=0 %s", keys).text, ' ');
    error err;
    assert_ok(options_parse((const option_group[]){{optimizer_options(), &settings}, {0}}, (int)words.count,
                            words.items, NULL, NULL, &err),
              &err);
    text_list_free(&words);
    return settings;
}

/* Each view has another size of gradient, so a norm that spanned two of them would show. */
static float gradient_at(int view, int64_t index) {
    return (float)(view * view + 1) * sinf((float)index + 1);
}

static void train(parameter_store *store, const char *keys, int steps) {
    const optimizer_settings settings = settings_of(keys);
    parameters_allocate_gradient(store, NULL);
    optimizer_allocate(&settings, store);
    for (int number = 1; number <= steps; number++) {
        for (int view = 0; view < VIEWS; view++) {
            float gradient[MOST];
            for (int64_t i = 0; i < MOST; i++)
                gradient[i] = gradient_at(view, i);
            view_write(store, &store->views.items[view], SLOT_GRADIENT, 0, view_elements(&store->views.items[view]),
                       gradient);
        }
        EACH (group, &store->groups)
            optimizer_update(&settings, store, *group,
                             &(optimizer_step){.lr = 0.1, .gradient_scale = 0.5, .number = number});
    }
}

/* Two steps on one gradient, with a momentum of 0.5, go 2.5 times as far as the first. */
static void assert_normalized(const parameter_store *trained, const parameter_store *start, int view) {
    const tensor_view *own = &trained->views.items[view];
    const int64_t count = view_elements(own);
    float before[MOST], after[MOST], read_by_ops[MOST];
    fetch(start, view, SLOT_WEIGHTS, before);
    fetch(trained, view, SLOT_WEIGHTS, after);
    double squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += pow(gradient_at(view, i), 2);
    for (int64_t i = 0; i < count; i++)
        assert_true(fabs(before[i] - after[i] - 0.25 * gradient_at(view, i) / sqrt(squares / (double)count)) < 1e-6);
    const flat_buffer *flat = own->owner->flat_buffer;
    dtype_widen_range(flat->type, flat->rounded ? flat->rounded : flat->slots[SLOT_WEIGHTS], view_offset(own), count,
                      read_by_ops);
    dtype_round(flat->type, after, count);
    assert_memory_equal(read_by_ops, after, (size_t)count * sizeof(float));
}

TEST(a_rule_gets_each_matrix_whole_and_leaves_other_roles_to_adamw) {
    for (int turn = 0; turn < 2; turn++) {
        const precision_kind precision = turn ? PRECISION_BF16 : PRECISION_FP32;
        parameter_store start = store_new(precision, OFFLOAD_NONE, NULL),
                        adamw = store_new(precision, OFFLOAD_NONE, NULL),
                        trained = store_new(precision, turn ? OFFLOAD_OPTIMIZER : OFFLOAD_NONE, NULL);
        train(&adamw, "--betas=0.8,0.9", 2);
        train(&trained, "--optimizer=normalized --matrix_momentum=0.5 --betas=0.8,0.9", 2);
        for (int view = 0; view < VIEWS; view++) {
            const tensor_view *own = &trained.views.items[view];
            const bool is_matrix = view != EMBEDDING && view != NORM;
            float have[MOST] = {0}, want[MOST] = {0};
            assert_string_equal(view_format(own, SLOT_RULE).name, is_matrix ? "momentum_buffer" : "exp_avg");
            assert_int_equal(own->owner->flat_buffer->slots[SLOT_RULE + 1] == NULL, is_matrix);
            fetch(&trained, view, SLOT_GRADIENT, have);
            assert_memory_equal(have, want, sizeof have);
            fetch(&trained, view, SLOT_WEIGHTS, have);
            fetch(&adamw, view, SLOT_WEIGHTS, want);
            if (is_matrix)
                assert_normalized(&trained, &start, view);
            else
                assert_memory_equal(have, want, sizeof have);
        }
        assert_int_equal(parameters_state_bytes(&trained), 4 * (3 * (MOST + WIDTH) + 2 * (8 * WIDTH + 21)));
        store_free(&start), store_free(&adamw), store_free(&trained);
    }
}

TEST(weight_decay_spares_vectors_only) {
    parameter_store plain = store_new(PRECISION_FP32, OFFLOAD_NONE, NULL),
                    decayed = store_new(PRECISION_FP32, OFFLOAD_NONE, NULL);
    train(&plain, "--optimizer=normalized", 1);
    train(&decayed, "--optimizer=normalized --weight_decay=0.5", 1);
    for (int view = 0; view < VIEWS; view++) {
        float first[MOST], second[MOST];
        fetch(&plain, view, SLOT_WEIGHTS, first);
        fetch(&decayed, view, SLOT_WEIGHTS, second);
        assert_int_equal(first[0] == second[0], view == NORM);
    }
    store_free(&plain), store_free(&decayed);
}

TEST(an_option_belongs_to_its_rule) {
    static const struct {
        const char *keys, *blamed, *words;
    } refused[] = {
        {"--momentum=0.9", "momentum", "belongs to optimizer = sgd; adamw has betas and eps"},
        {"--optimizer=sgd --matrix_momentum=0.5", "matrix_momentum", "belongs to optimizer = normalized"},
        {"--optimizer=normalized --nesterov", "nesterov", "belongs to optimizer = sgd"},
        {"--optimizer=normalized --betas=0.9,1", "betas", "below 1"},
        {"--optimizer=sgd --nesterov", "nesterov", "needs a momentum"},
    };
    error err;
    for (size_t i = 0; i < COUNT(refused); i++) {
        const optimizer_settings settings = settings_of(refused[i].keys);
        assert_refused(optimizer_check(&settings, &err), &err, refused[i].words);
        assert_string_equal(err.key, refused[i].blamed);
    }
    const optimizer_settings sgd = settings_of("--optimizer=sgd --betas=0.9,0.99 --eps=1e-8 --matrix_momentum=0.90"),
                             normalized = settings_of("--optimizer=normalized --betas=0.9,0.99");
    assert_ok(optimizer_check(&sgd, &err) && optimizer_check(&normalized, &err), &err);
    text_list idle = optimizer_idle_keys(&sgd);
    assert_int_equal(idle.count, 1);
    assert_string_equal(idle.items[0], "betas");
    text_list_free(&idle);
    assert_int_equal(optimizer_idle_keys(&normalized).count, 0);
    assert_ok(optimizer_check_sharded(&sgd, &err), &err);
    assert_refused(optimizer_check_sharded(&normalized, &err), &err, "optimizer = normalized needs them whole");
}

TEST(the_square_root_rule_asks_the_rules_in_use) {
    optimizer_settings sgd = settings_of("--optimizer=sgd"), normalized = settings_of("--optimizer=normalized");
    schedule_settings schedule = {.lr = 1};
    error err;
    assert_ok(square_root_rule_apply(64, 4, &sgd, &schedule, &err), &err);
    assert_true(schedule.lr == 4);
    assert_refused(square_root_rule_apply(64, 4, &normalized, &schedule, &err), &err, "would take the beta 0.9 to");
}

/* The weights that a view would have as floats, before and after a trip through the type. */
static void expected_weights(int view, float *exact, float *quantised) {
    parameter_store plain = store_new(PRECISION_FP32, OFFLOAD_NONE, NULL);
    const int64_t count = view_elements(&plain.views.items[view]);
    char blocks[MOST * sizeof(float)];
    fetch(&plain, view, SLOT_WEIGHTS, exact);
    dtype_narrow(DTYPE_Q8, exact, blocks, count);
    dtype_widen(DTYPE_Q8, blocks, quantised, count);
    store_free(&plain);
}

TEST(frozen_matrices_take_a_block_type_that_the_reference_matmul_reads) {
    for (precision_kind precision = PRECISION_FP32; precision <= PRECISION_BF16; precision++) {
        parameter_store store = store_new(precision, OFFLOAD_NONE, &(frozen_home){.type = DTYPE_Q8});
        const dtype usual = precision_of(precision).matrices, types[] = {usual, DTYPE_Q8, DTYPE_Q8, DTYPE_F32, usual};
        for (int view = 0; view < VIEWS; view++) {
            assert_int_equal(store.views.items[view].owner->type, types[view]);
            assert_int_equal((uintptr_t)store.views.items[view].owner->flat_buffer->values % 64, 0);
        }
        assert_int_equal(store.frozen_bytes, dtype_bytes(usual, 8 * WIDTH + 128) + 768 + 512);
        const parameter *fused = store.views.items[KEY].owner;
        float exact[MOST], quantised[MOST], x[WIDTH] = {0}, y[ROWS + 3];
        expected_weights(KEY, exact, quantised);
        x[40] = 1;
        LAUNCH(store.device, matmul, .m = 1, .n = fused->rows, .k = WIDTH, .a = {x, WIDTH, false},
               .b = {parameter_values(fused), WIDTH, true}, .b_type = fused->type, .factor = 1, .out = y,
               .out_stride = fused->rows, .float_out = true);
        for (int row = 0; row < 3; row++) {
            assert_true(y[ROWS + row] == quantised[row * WIDTH + 40]);
            assert_true(fabsf(y[ROWS + row] - exact[row * WIDTH + 40]) < 0.02F);
        }
        store_free(&store);
    }
}

TEST(state_in_a_block_type_comes_back_from_a_file_bit_for_bit) {
    parameter_store store = store_new(PRECISION_FP32, OFFLOAD_NONE, NULL);
    EACH (group, &store.groups)
        EACH_FLAT_BUFFER (flat, *group)
            flat->formats[SLOT_RULE] = (slot_format){"state", DTYPE_Q8};
    parameters_allocate_state(&store);
    const tensor_view *key = &store.views.items[KEY];
    assert_int_equal(view_format(key, SLOT_RULE).type, DTYPE_Q8);
    assert_int_equal(view_saved_type(&store.views.items[ODD], SLOT_RULE), DTYPE_F32);

    /* No code is 127, so widening and narrowing again would give other bytes. */
    struct __attribute__((packed)) {
        float scale;
        int8_t codes[32];
    } saved[3 * WIDTH / 32], loaded[COUNT(saved)];
    for (int i = 0; i < 3 * WIDTH; i++)
        saved[i / 32].scale = 0.5F, saved[i / 32].codes[i % 32] = (int8_t)(i % 101);
    const file_path folder = scratch_folder();
    json_t *tensors = json_build("[{ss so ss}]", "name", "key.state", "shape", view_shape(key), "dtype", "q8");
    safetensors_writer writer;
    tensor_store *files;
    uint64_t hash;
    error err;
    assert_ok(safetensors_create(&writer, path_join(folder.text, "model.safetensors").text, tensors, DTYPE_F32, &err) &&
                  safetensors_append(&writer, saved, sizeof saved, &err) && safetensors_finish(&writer, &hash, &err) &&
                  tensor_store_open(folder.text, &files, &err),
              &err);
    const stored_tensor *stored = tensor_store_find(files, "key.state");
    assert_ok(weights_read_view(&store, key, SLOT_RULE, files, stored, &err), &err);
    fetch(&store, KEY, SLOT_RULE, loaded);
    assert_memory_equal(loaded, saved, sizeof saved);

    float part[100]; /* begins and ends inside a block */
    assert_ok(tensor_store_read(files, stored, 37, COUNT(part), part, &err), &err);
    for (int i = 0; i < (int)COUNT(part); i++)
        assert_true(part[i] == 0.5F * (float)((37 + i) % 101));
    tensor_store_free(files);
    json_decref(tensors);
    folder_remove(folder.text);
    store_free(&store);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rule_gets_each_matrix_whole_and_leaves_other_roles_to_adamw),
        cmocka_unit_test(weight_decay_spares_vectors_only),
        cmocka_unit_test(an_option_belongs_to_its_rule),
        cmocka_unit_test(the_square_root_rule_asks_the_rules_in_use),
        cmocka_unit_test(frozen_matrices_take_a_block_type_that_the_reference_matmul_reads),
        cmocka_unit_test(state_in_a_block_type_comes_back_from_a_file_bit_for_bit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
