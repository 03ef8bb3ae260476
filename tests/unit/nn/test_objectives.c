/* Each objective's gradient is that of the loss which it reports. The manual's recipe is among them. */
#include "tests/unit/unit.h"

#include <math.h>

#include "base/random.h"
#include "nn/store/weights.h"
#include "objectives/cross_entropy.h"
#include "tests/unit/nn/passes.h"

/* This table is linked in place of the library's own. */
extern const objective record_mean_objective;
#define ROW(name) &name##_objective,
const objective *const objective_table[] = {&record_mean_objective, OBJECTIVES(ROW) NULL};

enum { TOKENS = 12, RECORDS = 3, CLASSES = 7, NO = LABEL_IGNORED };

/* The records have 2, 0 and 5 targets. */
static const int32_t ids[TOKENS] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0, 3},
                     labels[TOKENS] = {1, 2, 3, NO, NO, 6, 7, NO, 9, 10, 0, 3}, records[] = {0, 3, 5, TOKENS},
                     rows[] = {0, 1, 2, 3}, classes[RECORDS] = {2, 0, 6};
static const data_batch batch = {
    TOKENS,  RECORDS, RECORDS,
    records, rows,    .arrays = {{&input_ids_array, ids}, {&labels_array, labels}, {&label_array, classes}}};

typedef struct {
    model_architecture architecture;
    json_t *classes;
    model *model;
    tape tape;
    ragged_batch rows;
    record_loss losses[RECORDS]; /* of the last pass, */
    named_sums sums;             /* as are these */
} fixture;

static fixture *fixture_new(const char *table, bool classifies) {
    static const char config[] = "{\"model_type\": \"llama\", \"vocab_size\": 11, \"hidden_size\": 8,"
                                 "\"num_hidden_layers\": 1, \"num_attention_heads\": 2, \"intermediate_size\": 12}";
    const file_path folder = scratch_folder(), path = path_join(folder.text, "config.json");
    fixture *f = NEW(fixture);
    device *on = NULL;
    error err;
    assert_ok(file_replace(path.text, config, strlen(config), false, &err) &&
                  architecture_read(path.text, &f->architecture, &err) &&
                  device_open((device_settings){table, .threads = 1}, &on, &err),
              &err);
    folder_remove(folder.text);
    f->classes = classifies ? json_build("[sssssss]", "a", "b", "c", "d", "e", "f", "g") : NULL;
    f->model =
        model_new(&(model_spec){&f->architecture, .tuning = {.classes = f->classes}}, on, TOKENS, (frozen_home){0});
    EACH (view, &f->model->parameters.views)
        weights_randomize(&f->model->parameters, view, 1, 0.4F);
    parameters_allocate_gradient(&f->model->parameters, NULL);
    f->tape = (tape){.device = on, .rows = &f->rows, .gradient_scale = 4};
    ragged_init(&f->rows, on, (ragged_capacity){TOKENS, TOKENS, .weighs_targets = true});
    return f;
}

static void fixture_free(fixture *f) {
    device *on = f->tape.device;
    tape_free(&f->tape);
    ragged_free(&f->rows);
    model_free(f->model);
    architecture_free(&f->architecture);
    json_decref(f->classes);
    device_free(on);
    free(f);
}

static double summed_loss(fixture *f, const objective *goal, bool trains) {
    batch_targets targets = {0};
    objective_choose_targets(goal, &batch, &targets);
    ragged_load(&f->rows, f->tape.device, &batch, &targets, (batch_place){0}, 0, RECORDS);
    f->tape.recording = trains;
    run_loaded_pass(f->model, goal, &f->tape);
    f->sums = (named_sums){0};
    double sum = 0;
    for (int64_t record = 0; record < RECORDS; record++) {
        f->losses[record] =
            goal->score(&(head_results){&batch, &targets, .statistics = f->rows.statistics}, record, &f->sums);
        sum += f->losses[record].sum;
    }
    targets_free(&targets);
    return sum;
}

/* Moves one tensor along a random direction, and returns the gradient's part along it. */
static double nudge(fixture *f, const tensor_view *view, float distance) {
    float direction[128], weights[128], gradient[128];
    const int64_t count = view_elements(view);
    assert_true(count <= (int64_t)COUNT(weights));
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

static void assert_gradient_is_the_slope(const objective *goal, const char *table, double smoothing) {
    const float distance = 1e-3F;
    fixture *f = fixture_new(table, goal == &classify_objective);
    cross_entropy_values.label_smoothing = smoothing;
    EACH (view, &f->model->parameters.views) {
        parameters_clear_gradient(&f->model->parameters);
        summed_loss(f, goal, true);
        const double slope = nudge(f, view, distance), above = summed_loss(f, goal, true);
        nudge(f, view, -2 * distance);
        const double measured = (above - summed_loss(f, goal, true)) / (2 * distance);
        nudge(f, view, distance);
        assert_true(slope != 0 && fabs(measured - slope) <= 3e-3 * (1 + fabs(slope)));
    }
    cross_entropy_values.label_smoothing = 0;
    fixture_free(f);
}

TEST(gradients_match_finite_differences) {
    const objective *const goals[] = {&causal_lm_objective, &classify_objective, &record_mean_objective};
    for (size_t i = 0; i < COUNT(goals); i++) {
        assert_gradient_is_the_slope(goals[i], "auto", 0);
        assert_gradient_is_the_slope(goals[i], "auto", 0.3);
        assert_gradient_is_the_slope(goals[i], "ref", 0.3);
    }
}

TEST(only_training_is_smoothed) {
    fixture *f = fixture_new("auto", false);
    const double plain = summed_loss(f, &causal_lm_objective, true);
    cross_entropy_values.label_smoothing = 0.3;
    assert_true(summed_loss(f, &causal_lm_objective, false) == plain);
    assert_true(fabs(summed_loss(f, &causal_lm_objective, true) - plain) > 1e-2);
    cross_entropy_values.label_smoothing = 0;
    fixture_free(f);
}

TEST(a_label_ranks_behind_the_classes_with_higher_logits) {
    fixture *f = fixture_new("auto", true);
    float logits[RECORDS][CLASSES];
    summed_loss(f, &image_objective, false);
    op_logits(&f->tape, blocks_forward(&f->model->blocks, &f->tape), &f->model->output, logits[0]);
    int hits = 0, top5_hits = 0;
    for (int record = 0; record < RECORDS; record++) {
        int higher = 0;
        for (int other = 0; other < CLASSES; other++)
            higher += logits[record][other] > logits[record][classes[record]];
        assert_int_equal(f->rows.statistics[record].label_rank, higher);
        hits += higher == 0, top5_hits += higher < 5;
    }
    assert_true(named_sums_get(&f->sums, "hits") == hits && named_sums_get(&f->sums, "top5_hits") == top5_hits);
    fixture_free(f);
}

TEST(an_option_of_an_objective_that_was_not_chosen_is_refused) {
    const option_group *all = objective_add_options((const option_group[]){{0}});
    const learning_problem text = {0}, classified = {.has_classes = true};
    error err;
    assert_ok(options_parse(all, 2, (char *[]){"--label_smoothing=0.1", "--mean_per_record=true"}, NULL, NULL, &err),
              &err);
    assert_true(objective_choose(text) == &record_mean_objective &&
                objective_choose(classified) == &classify_objective);
    assert_ok(objective_check_options(&record_mean_objective, &err), &err);
    assert_refused(objective_check_options(&classify_objective, &err), &err, "an objective that does not apply");
    assert_string_equal(err.key, "mean_per_record");

    /* A run folder's manifest lists every key, so a default that is written out must pass. */
    assert_ok(options_parse(all, 1, (char *[]){"--mean_per_record=false"}, NULL, NULL, &err), &err);
    assert_true(objective_choose(text) == &causal_lm_objective);
    assert_ok(objective_check_options(&classify_objective, &err), &err);
}

TEST(the_recipe_takes_the_mean_of_each_record) {
    const objective *recipe = &record_mean_objective;
    fixture *f = fixture_new("auto", false);
    summed_loss(f, &causal_lm_objective, false);
    assert_true(f->losses[0].count == 2 && f->losses[1].count == 0 && f->losses[2].count == 5);
    const double means = f->losses[0].sum / 2 + f->losses[2].sum / 5;
    assert_true(fabs(summed_loss(f, recipe, false) - means) <= 1e-12);
    assert_true(f->losses[0].count == 1 && f->losses[1].count == 0 && f->losses[2].count == 1);
    assert_true(named_sums_get(&f->sums, recipe->metrics[0].sum) == 7);
    fixture_free(f);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(gradients_match_finite_differences),
                                       cmocka_unit_test(only_training_is_smoothed),
                                       cmocka_unit_test(a_label_ranks_behind_the_classes_with_higher_logits),
                                       cmocka_unit_test(an_option_of_an_objective_that_was_not_chosen_is_refused),
                                       cmocka_unit_test(the_recipe_takes_the_mean_of_each_record)};
    return cmocka_run_group_tests_name("objectives", tests, NULL, NULL);
}
