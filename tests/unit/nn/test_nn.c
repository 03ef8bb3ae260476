/* Whole models on the tape: gradients against finite differences, records kept apart, and memory. */
#include "tests/unit/unit.h"

#include <math.h>

#include "base/random.h"
#include "models/model.h"
#include "nn/store/weights.h"
#include "tests/unit/nn/passes.h"

typedef struct {
    model_architecture architecture;
    json_t *classes;
    device *on;
    model *model;
    tape tape;
    ragged_batch rows;
} fixture;

enum { CAPACITY = 12 };

static const char llama_sizes[] = "\"intermediate_size\": 12, \"num_key_value_heads\": 1, \"head_dim\": 6";

static char *all_linear[] = {ADAPTER_ALL_LINEAR};

static fixture *fixture_sized(const char *table, const char *keys, adapter_kind kind, bool classifies,
                              int64_t capacity) {
    file_path folder = scratch_folder(), path = path_join(folder.text, "config.json");
    char *text =
        text_format("{\"vocab_size\": 11, \"hidden_size\": 8, \"num_hidden_layers\": 2, \"num_attention_heads\": 2,"
                    "\"max_position_embeddings\": 12, %s, %s}",
                    llama_sizes, keys);
    fixture *f = NEW(fixture);
    error err;
    assert_ok(file_replace(path.text, text, strlen(text), false, &err) &&
                  architecture_read(path.text, &f->architecture, &err) &&
                  device_open((device_settings){table, .threads = 2}, &f->on, &err),
              &err);
    folder_remove(folder.text);
    free(text);
    f->classes = classifies ? json_build("[sss]", "a", "b", "c") : NULL;
    const model_tuning tuning = {f->classes, .adapter = {kind, .rank = 2, .alpha = 3, .dropout = 0.2,
                                                         .targets = {all_linear, 1, 1}, .prompt_rows = 2}};
    f->model = model_new(&(model_spec){&f->architecture, .tuning = tuning}, f->on, capacity, (frozen_home){0});
    EACH (view, &f->model->parameters.views) {
        view->init = view->init == INIT_ONES ? INIT_ONES : INIT_NORMAL; /* a zero would hide a wrong gradient */
        weights_randomize(&f->model->parameters, view, 1, 0.4F);
    }
    parameters_allocate_gradient(&f->model->parameters, NULL);
    f->tape = (tape){f->on, &f->rows, .gradient_scale = 4};
    ragged_init(&f->rows, f->on,
                (ragged_capacity){capacity, capacity, .prompt_rows = adapter_prompt_rows(&tuning.adapter)});
    return f;
}

static fixture *fixture_tuned(const char *table, const char *keys, adapter_kind kind, bool classifies) {
    return fixture_sized(table, keys, kind, classifies, CAPACITY);
}

static fixture *fixture_new(const char *table, const char *keys) {
    return fixture_tuned(table, keys, ADAPTER_NONE, false);
}

static void fixture_free(fixture *f) {
    tape_free(&f->tape);
    ragged_free(&f->rows);
    model_free(f->model);
    architecture_free(&f->architecture);
    json_decref(f->classes);
    device_free(f->on);
    free(f);
}

/* Training has dropout, and adds to the gradient. */
static double summed_loss(fixture *f, const int32_t *ids, const int32_t *offsets, int64_t records, bool trains) {
    static const int32_t rows[] = {0, 1, 2, 3}, classes[] = {2, 0};
    const data_batch batch = {
        offsets[records], records, records,
        offsets,          rows,    .arrays = {{&input_ids_array, ids}, {&labels_array, ids}, {&label_array, classes}}};
    const objective *goal = usual_objective(f->model);
    f->tape.recording = trains;
    assert_int_equal(load_records(goal, &f->tape, &batch, (batch_place){5, 0}, 0, records), records);
    run_loaded_pass(f->model, goal, &f->tape);
    double loss = 0;
    for (const softmax_statistics *each = f->rows.statistics; each < f->rows.statistics + f->rows.shape.targets; each++)
        loss += log((double)each->sum) + each->highest - each->label_logit;
    return loss;
}

static const int32_t ids[] = {1, 2, 3, 4, 5, 6, 7, 8}, offsets[] = {0, 3, 8};

/* Moves one tensor along a random direction, and returns the gradient's part along it. */
static double nudge(fixture *f, const tensor_view *view, float distance) {
    float direction[512], weights[512], gradient[512];
    int64_t count = view_elements(view);
    random_normals(random_key(0, view->name), 0, count, 1, direction);
    view_fetch(&f->model->parameters, STREAM_MAIN, view, SLOT_WEIGHTS, 0, count, weights);
    view_fetch(&f->model->parameters, STREAM_MAIN, view, SLOT_GRADIENT, 0, count, gradient);
    double along = 0;
    for (int64_t i = 0; i < count; i++) {
        weights[i] += distance * direction[i];
        along += (double)gradient[i] * direction[i];
    }
    view_write(&f->model->parameters, view, SLOT_WEIGHTS, 0, count, weights);
    return along;
}

static const char lfm2[] = "\"model_type\": \"lfm2\", \"full_attn_idxs\": [1], \"conv_bias\": true,"
                           "\"block_auto_adjust_ff_dim\": false, \"pad_token_id\": null";
static const char qwen3_5[] = "\"model_type\": \"qwen3_5_text\", \"full_attention_interval\": 2,"
                              "\"linear_num_key_heads\": 1, \"linear_num_value_heads\": 2, \"linear_key_head_dim\": 4,"
                              "\"linear_value_head_dim\": 3, \"partial_rotary_factor\": 0.7";
static const char gemma_keys[] = "\"model_type\": \"gemma2\", \"final_logit_softcapping\": 1.5";
static const char granite_keys[] =
    "\"model_type\": \"granite\", \"logits_scaling\": 3, \"embedding_multiplier\": 2, \"residual_multiplier\": 0.5";

static const char *const variants[] = {
    "\"model_type\": \"llama\", \"attention_bias\": true, \"mlp_bias\": true, \"attention_dropout\": 0.2",
    "\"model_type\": \"mistral\", \"sliding_window\": 3",
    "\"model_type\": \"qwen3\", \"tie_word_embeddings\": true",
    "\"model_type\": \"gpt2\", \"scale_attn_by_inverse_layer_idx\": true",
    "\"model_type\": \"bloom\", \"hidden_dropout\": 0.2, \"attention_dropout\": 0.1",
    "\"model_type\": \"bloom\", \"apply_residual_connection_post_layernorm\": true",
    qwen3_5,
    lfm2,
    gemma_keys,
    granite_keys,
    "\"model_type\": \"olmo2\", \"pad_token_id\": null",
};

static void assert_gradients_match(fixture *f) {
    const float distance = 1e-3F;
    EACH (view, &f->model->parameters.views) {
        if (!view_trains(view))
            continue;
        parameters_clear_gradient(&f->model->parameters);
        summed_loss(f, ids, offsets, 2, true);
        double slope = nudge(f, view, distance), above = summed_loss(f, ids, offsets, 2, true);
        nudge(f, view, -2 * distance);
        double measured = (above - summed_loss(f, ids, offsets, 2, true)) / (2 * distance);
        nudge(f, view, distance);
        if (!(slope != 0 && fabs(measured - slope) <= 3e-3 * (1 + fabs(slope))))
            print_error("%s: %g, not %g\n", view->name, slope, measured);
        assert_true(slope != 0 && fabs(measured - slope) <= 3e-3 * (1 + fabs(slope)));
    }
}

/* With dropout on, whose masks repeat; and with a loss scale, which must not show. */
TEST(gradients_match_finite_differences) {
    for (size_t i = 0; i < COUNT(variants); i++) {
        for (adapter_kind kind = ADAPTER_NONE; kind <= ADAPTER_DEEP_PROMPT; kind++) {
            fixture *f = fixture_tuned("ref", variants[i], kind, (i + kind) % 3 == 1);
            int64_t resting = f->on->used_bytes;
            assert_gradients_match(f);
            assert_int_equal(f->on->used_bytes, resting);
            fixture_free(f);
        }
    }
}

static void compute_logits(fixture *f, float *out) {
    op_logits(&f->tape, blocks_forward(&f->model->blocks, &f->tape), &f->model->output, out);
    tape_forget(&f->tape, NULL);
}

/* Greedy decoding would not notice a missing cap or divisor, which keep the logits' order. */
TEST(generation_has_the_probabilities_of_training) {
    const char *const keys[] = {gemma_keys, granite_keys};
    for (size_t i = 0; i < COUNT(keys); i++) {
        fixture *f = fixture_new("auto", keys[i]);
        const double loss = summed_loss(f, ids, (const int32_t[]){0, 2}, 1, false);
        float logits[11];
        ragged_load_text(&f->rows, f->on, ids, 1);
        compute_logits(f, logits);
        double sum = 0;
        for (size_t id = 0; id < COUNT(logits); id++)
            sum += exp((double)logits[id]);
        assert_true(fabs(log(sum) - logits[ids[1]] - loss) <= 1e-5);
        fixture_free(f);
    }
}

/* Only the policy changes here, so that nothing but the scale is rounded. */
TEST(gemma_rounds_its_embedding_scale_to_the_type_of_the_weights) {
    const float scales[] = {[DTYPE_F32] = sqrtf(8), [DTYPE_BF16] = 2.828125F};
    fixture *f = fixture_new("ref", gemma_keys);
    const float *row = (const float *)parameter_values(f->model->output.weight) + ids[0] * 8;
    ragged_load_text(&f->rows, f->on, ids, 1);
    for (dtype type = DTYPE_F32; type <= DTYPE_BF16; type++) {
        f->on->settings.precision.matrices = type;
        const tensor *x = blocks_run(&f->model->blocks, &f->tape, 0, 1, NULL);
        assert_true(row[0] != 0 && ((const float *)x->data)[0] == row[0] * scales[type]);
        tape_forget(&f->tape, NULL);
    }
    fixture_free(f);
}

TEST(packed_records_do_not_see_each_other) {
    fixture *f = fixture_new("auto", "\"model_type\": \"llama\"");
    double apart = summed_loss(f, ids, offsets, 1, false) + summed_loss(f, ids, offsets + 1, 1, false);
    assert_true(fabs(summed_loss(f, ids, offsets, 2, false) - apart) <= 1e-6 * apart);
    assert_int_equal(f->rows.shape.targets, 6);
    fixture_free(f);
}

/* The records start inside a chunk of the delta rule, and one is shorter than the convolution. */
TEST(no_state_or_history_leaks_between_records) {
    enum { TOKENS = 290, RECORDS = 3 };
    static const int32_t starts[RECORDS + 1] = {0, 141, 143, TOKENS};
    const char *const hybrids[] = {qwen3_5, lfm2};
    for (size_t i = 0; i < COUNT(hybrids); i++) {
        fixture *f = fixture_sized("auto", hybrids[i], ADAPTER_NONE, false, TOKENS);
        int32_t text[TOKENS];
        softmax_statistics before[TOKENS];
        for (int token = 0; token < TOKENS; token++)
            text[token] = (int32_t)(random_bits(1, (uint64_t)token) % 11);
        summed_loss(f, text, starts, RECORDS, false);
        for (int changed = 0; changed < RECORDS; changed++) {
            memcpy(before, f->rows.statistics, (TOKENS - RECORDS) * sizeof *before);
            for (int token = starts[changed]; token < starts[changed + 1]; token++)
                text[token] = (text[token] + 1) % 11;
            summed_loss(f, text, starts, RECORDS, false);
            for (int record = 0; record < RECORDS; record++) {
                const int first = starts[record] - record, targets = starts[record + 1] - starts[record] - 1;
                const bool same = !memcmp(before + first, f->rows.statistics + first, (size_t)targets * sizeof *before);
                assert_true(same == (record != changed));
            }
        }
        fixture_free(f);
    }
}

TEST(a_step_gives_back_all_it_takes) {
    fixture *f = fixture_new("auto", "\"model_type\": \"qwen3\"");
    int64_t resting = f->on->used_bytes;
    summed_loss(f, ids, offsets, 2, true);
    int64_t peak = f->on->peak_bytes;
    summed_loss(f, ids, offsets, 1, true);
    summed_loss(f, ids, offsets, 2, false);
    assert_int_equal(f->on->used_bytes, resting);
    assert_int_equal(f->on->peak_bytes, peak);
    fixture_free(f);
}

typedef VECTOR(const parameter_group *) group_list;

static void note_group(void *context, const parameter_group *group) {
    group_list *announced = context;
    PUSH(announced, group);
}

TEST(a_tied_embedding_is_announced_once_and_last) {
    fixture *f = fixture_new("auto", "\"model_type\": \"llama\", \"tie_word_embeddings\": true");
    group_list announced = {0};
    blocks_backward(&f->model->blocks, &f->tape, &(gradient_listener){note_group, &announced});
    assert_int_equal(announced.count, 4);
    for (size_t i = 0; i < announced.count; i++)
        assert_ptr_equal(announced.items[i], f->model->parameters.groups.items[3 - i]);
    free(announced.items);
    fixture_free(f);
}

/* Returns the model's work. */
static double train_once(fixture *f, float gradient[][512]) {
    summed_loss(f, ids, offsets, 2, true);
    EACH (view, &f->model->parameters.views)
        if (view_trains(view))
            view_fetch(&f->model->parameters, STREAM_MAIN, view, SLOT_GRADIENT, 0, view_elements(view), *gradient++);
    return f->tape.flops;
}

TEST(fillers_add_nothing_to_a_gradient_or_to_the_count_of_work) {
    static float plain[100][512], rounded[100][512];
    for (size_t i = 0; i < COUNT(variants); i++) {
        const adapter_kind kind = (adapter_kind[]){ADAPTER_LORA, ADAPTER_DEEP_PROMPT, ADAPTER_NONE}[i % 3];
        fixture *f = fixture_tuned("ref", variants[i], kind, i == 2),
                *g = fixture_tuned("ref", variants[i], kind, i == 2);
        ragged_free(&g->rows);
        ragged_init(&g->rows, g->on, ragged_with_fillers(f->rows.capacity));
        assert_true(f->model->parameters.views.count <= COUNT(plain));
        assert_true(train_once(f, plain) == train_once(g, rounded));
        assert_true(g->rows.fillers.tokens > 0 && g->rows.fillers.targets > 0);
        for (size_t at = 0; at < COUNT(plain) * COUNT(*plain); at++)
            assert_true(plain[at / 512][at % 512] == rounded[at / 512][at % 512]);
        fixture_free(f);
        fixture_free(g);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gradients_match_finite_differences),
        cmocka_unit_test(fillers_add_nothing_to_a_gradient_or_to_the_count_of_work),
        cmocka_unit_test(generation_has_the_probabilities_of_training),
        cmocka_unit_test(gemma_rounds_its_embedding_scale_to_the_type_of_the_weights),
        cmocka_unit_test(packed_records_do_not_see_each_other),
        cmocka_unit_test(no_state_or_history_leaks_between_records),
        cmocka_unit_test(a_step_gives_back_all_it_takes),
        cmocka_unit_test(a_tied_embedding_is_announced_once_and_last),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
