/* Tensor parallelism: forked ranks, each of which compares its pieces with a whole model of its own. */
#include "tests/unit/unit.h"

#include <math.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "models/model.h"
#include "nn/store/weights.h"
#include "objectives/cross_entropy.h"
#include "parallel/process_group.h"
#include "tests/unit/nn/passes.h"

typedef struct {
    const char *keys, *table;
    precision_kind precision;
    adapter_kind kind;
    bool classifies;
    int ranks;
} split_case;

typedef struct {
    model *model;
    tape tape;
    ragged_batch rows;
} subject;

enum { TOKENS = 21, CAPACITY = TOKENS + 4 };

/* Neither the vocabulary nor the MLP divides by 2, 3 or 4; and 12 heads give ALiBi slopes of both its kinds. */
static model_architecture architecture_of(const char *keys) {
    file_path folder = scratch_folder(), path = path_join(folder.text, "config.json");
    char *text = text_format("{\"vocab_size\": 17, \"hidden_size\": 24, \"num_hidden_layers\": 2, \"head_dim\": 4,"
                             "\"num_attention_heads\": 12, \"intermediate_size\": 13, \"n_inner\": 13, %s}",
                             keys);
    model_architecture config;
    error err;
    assert_ok(file_replace(path.text, text, strlen(text), false, &err) && architecture_read(path.text, &config, &err),
              &err);
    folder_remove(folder.text);
    free(text);
    return config;
}

static void subject_open(subject *self, const model_spec *spec, const split_case *c, process_group_settings place) {
    device *on;
    error err;
    CHECK(device_open((device_settings){c->table, .threads = 1, .precision = precision_of(c->precision)}, &on, &err));
    const model_spec own = {spec->architecture, spec->tuning, {.tensor = {place.rank, place.size}}};
    self->model = model_new(&own, on, CAPACITY, (frozen_home){0});
    EACH (view, &self->model->parameters.views) {
        view->init = view->init == INIT_ZEROS ? INIT_NORMAL : view->init; /* a zero would hide a bias added twice */
        weights_randomize(&self->model->parameters, view, 1, 0.2F);
    }
    parameters_allocate_gradient(&self->model->parameters, NULL);
    self->tape = (tape){on, &self->rows, true, .gradient_scale = 4, .tensor_group = process_group_new(on, place)};
    ragged_init(&self->rows, on,
                (ragged_capacity){CAPACITY, CAPACITY, .prompt_rows = adapter_prompt_rows(&spec->tuning.adapter)});
}

/* Two passes, so that the gradient accumulates. The second has label smoothing. */
static void subject_train(subject *self) {
    static const int32_t records[] = {0, 8, TOKENS}, rows[] = {0, 1, 2}, classes[] = {2, 0};
    int32_t ids[TOKENS];
    for (int32_t i = 0; i < TOKENS; i++)
        ids[i] = i * 5 % 17;
    const data_batch batch = {
        TOKENS,  2,    2,
        records, rows, .arrays = {{&input_ids_array, ids}, {&labels_array, ids}, {&label_array, classes}}};
    for (uint64_t pass = 0; pass < 2; pass++) {
        cross_entropy_values.label_smoothing = pass ? 0.2 : 0;
        load_records(usual_objective(self->model), &self->tape, &batch, (batch_place){pass, 0}, 0, 2);
        run_loaded_pass(self->model, usual_objective(self->model), &self->tape);
    }
}

static float *fetched(const subject *self, const tensor_view *view, state_slot which) {
    float *values = NEW_ARRAY(float, view_elements(view));
    view_fetch(&self->model->parameters, STREAM_MAIN, view, which, 0, view_elements(view), values);
    return values;
}

static bool same_on_all_ranks(process_group *all, const void *own, int64_t bytes) {
    char *theirs = NEW_ARRAY(char, process_group_size(all) * bytes);
    all_gather_host(all, own, theirs, bytes);
    const bool same = memcmp(theirs, own, (size_t)bytes) == 0;
    free(theirs);
    return same;
}

static bool gradients_agree(const subject *whole, const subject *part, size_t index, double tolerance) {
    const tensor_view *all = &whole->model->parameters.views.items[index],
                      *own = &part->model->parameters.views.items[index];
    if (!view_trains(all))
        return true;
    float *want = fetched(whole, all, SLOT_GRADIENT), *have = fetched(part, own, SLOT_GRADIENT);
    double size = 0, distance = 0;
    for (int64_t i = 0; i < view_elements(all); i++)
        size += (double)want[i] * want[i];
    for (int64_t i = 0; i < view_elements(own); i++)
        distance += pow((double)have[i] - want[piece_index(&own->piece, i)], 2);
    bool agree = own->owner->split.axis != SPLIT_NONE ||
                 same_on_all_ranks(part->tape.tensor_group, have, view_elements(own) * (int64_t)sizeof(float));
    agree &= size > 0 && sqrt(distance) <= tolerance * sqrt(size);
    if (!agree)
        fprintf(stderr, "%s: a gradient of %g is off by %g\n", all->name, sqrt(size), sqrt(distance));
    free(want);
    free(have);
    return agree;
}

static double loss_of(const softmax_statistics *target) {
    return log((double)target->sum) + target->highest - target->label_logit;
}

static bool rank_agrees(const model_spec *spec, const split_case *c, process_group_settings place) {
    subject whole, part;
    subject_open(&whole, spec, c, (process_group_settings){.size = 1});
    subject_open(&part, spec, c, place);
    const int64_t resting = part.tape.device->used_bytes;
    subject_train(&whole);
    subject_train(&part);
    const double tolerance = c->precision == PRECISION_FP32 ? 1e-5 : c->precision == PRECISION_FP16 ? 1e-2 : 8e-2;
    bool agrees = part.tape.device->used_bytes == resting;
    for (size_t i = 0; i < whole.model->parameters.views.count; i++)
        agrees &= gradients_agree(&whole, &part, i, tolerance);
    for (int64_t i = 0; i < whole.rows.shape.targets; i++) {
        const softmax_statistics *want = &whole.rows.statistics[i], *have = &part.rows.statistics[i];
        agrees &= fabs(loss_of(have) - loss_of(want)) <= tolerance &&
                  (c->precision != PRECISION_FP32 || have->label_rank == want->label_rank);
    }
    uint64_t hashes[4], sum = 0;
    all_gather_host(part.tape.tensor_group, &(uint64_t){parameters_hash(&part.model->parameters)}, hashes, sizeof sum);
    for (int rank = 0; rank < place.size; rank++)
        sum += hashes[rank];
    return agrees && sum == parameters_hash(&whole.model->parameters) &&
           parameters_count(&part.model->parameters, true) == parameters_count(&whole.model->parameters, true);
}

/* The first rank that fails ends the others, which might wait for it. */
static bool all_succeed(pid_t *ranks, int count) {
    bool ok = true;
    for (int left = count, status; left > 0; left--) {
        const pid_t ended = wait(&status);
        ok &= status == 0;
        for (int rank = 0; rank < count; rank++) {
            ranks[rank] = ranks[rank] == ended ? 0 : ranks[rank];
            if (!ok && ranks[rank])
                kill(ranks[rank], SIGKILL);
        }
    }
    return ok;
}

static char *all_linear[] = {ADAPTER_ALL_LINEAR};

static void assert_split_agrees(split_case c) {
    model_architecture config = architecture_of(c.keys);
    json_t *classes = c.classifies ? json_build("[sss]", "a", "b", "c") : NULL;
    const model_spec spec = {&config,
                             .tuning = {classes, .adapter = {c.kind, .rank = 2, .alpha = 3, .dropout = 0.2,
                                                             .targets = {all_linear, 1, 1}, .prompt_rows = 2}}};
    const size_t bytes = (size_t)process_group_shared_bytes(c.ranks);
    void *shared = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t ranks[4];
    for (int rank = 0; rank < c.ranks; rank++) {
        ranks[rank] = fork();
        assert_true(ranks[rank] >= 0);
        if (ranks[rank] == 0)
            _exit(!rank_agrees(&spec, &c, (process_group_settings){rank, c.ranks, .shared = shared}));
    }
    const bool ok = all_succeed(ranks, c.ranks);
    munmap(shared, bytes);
    json_decref(classes);
    architecture_free(&config);
    if (!ok)
        print_error("%s on %d ranks, %s, %s, adapter %d\n", c.keys, c.ranks, c.table,
                    precision_name(precision_of(c.precision)), c.kind);
    assert_true(ok);
}

static const struct {
    const char *keys;
    int ranks[2];
} variants[] = {
    {"\"model_type\": \"llama\", \"attention_bias\": true, \"mlp_bias\": true, \"attention_dropout\": 0.2,"
     "\"pad_token_id\": 15",
     {3, 4}},
    {"\"model_type\": \"mistral\", \"sliding_window\": 6, \"num_key_value_heads\": 4", {2, 4}},
    {"\"model_type\": \"qwen2\", \"num_key_value_heads\": 6", {2, 3}},
    {"\"model_type\": \"qwen3\", \"tie_word_embeddings\": true, \"num_key_value_heads\": 6", {2, 3}},
    {"\"model_type\": \"gpt2\", \"n_positions\": 32", {3, 4}},
    {"\"model_type\": \"bloom\", \"hidden_dropout\": 0.2, \"attention_dropout\": 0.1", {2, 3}},
    {"\"model_type\": \"bloom\", \"apply_residual_connection_post_layernorm\": true", {4, 3}},
    {"\"model_type\": \"lfm2\", \"full_attn_idxs\": [1], \"conv_bias\": true, \"num_key_value_heads\": 6, "
     "\"block_multiple_of\": 5",
     {2, 3}},
    {"\"model_type\": \"qwen3_5_text\", \"full_attention_interval\": 2, \"num_key_value_heads\": 6, \"head_dim\": 8,"
     "\"linear_num_key_heads\": 6, \"linear_num_value_heads\": 12, \"linear_key_head_dim\": 4, "
     "\"linear_value_head_dim\": 3",
     {3, 2}},
};

TEST(every_family_and_adapter_has_the_gradient_of_one_process) {
    for (size_t i = 0; i < COUNT(variants); i++)
        for (adapter_kind kind = ADAPTER_NONE; kind <= ADAPTER_DEEP_PROMPT; kind++)
            for (int way = 0; way < 2; way++)
                assert_split_agrees((split_case){variants[i].keys, (i + way) % 2 ? "ref" : "auto", PRECISION_FP32, kind,
                                                 way && (i + kind) % 2, variants[i].ranks[way]});
}

TEST(so_has_it_in_sixteen_bits) {
    for (size_t i = 0; i < COUNT(variants); i++)
        for (int way = 0; way < 2; way++)
            assert_split_agrees((split_case){variants[i].keys, "auto", way ? PRECISION_FP16 : PRECISION_BF16,
                                             (i + way) % 2 ? ADAPTER_LORA : ADAPTER_NONE, false,
                                             variants[i].ranks[way]});
}

TEST(an_impossible_split_is_refused_with_the_numbers) {
    model_architecture config = architecture_of("\"model_type\": \"llama\", \"num_key_value_heads\": 6");
    error err;
    assert_ok(architecture_check_split(&config, 6, &err), &err);
    assert_refused(architecture_check_split(&config, 5, &err), &err,
                   "5 does not divide the model's 12 attention heads");
    assert_refused(architecture_check_split(&config, 12, &err), &err, "6 key-value heads; it can be 1, 2, 3, 6");
    config.mlp_width = 5;
    assert_refused(architecture_check_split(&config, 6, &err), &err, "an MLP of width 5");
    architecture_free(&config);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_family_and_adapter_has_the_gradient_of_one_process),
        cmocka_unit_test(so_has_it_in_sixteen_bits),
        cmocka_unit_test(an_impossible_split_is_refused_with_the_numbers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
