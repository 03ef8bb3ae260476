/* ZeRO, offload and recomputation in the parameter store: forked replicas against a whole model of their own. */
#include "tests/unit/unit.h"

#include <math.h>

#include "models/model.h"
#include "nn/optim/optimizer.h"
#include "nn/store/shard_prefetch.h"
#include "nn/store/weights.h"
#include "tests/unit/forked.h"
#include "tests/unit/nn/passes.h"

typedef struct {
    model_spec spec;
    const char *table;
    precision_kind precision;
} trial;

typedef struct {
    model_spec spec;
    model *model;
    tape tape;
    ragged_batch rows;
} subject;

enum { RECORDS = 4, LENGTH = 5, CAPACITY = LENGTH + 2, STEPS = 2 };

static optimizer_settings sgd;

static model_architecture architecture_of(const char *keys) {
    file_path folder = scratch_folder(), path = path_join(folder.text, "config.json");
    char *text = text_format("{\"vocab_size\": 37, \"hidden_size\": 24, \"num_hidden_layers\": 3, \"head_dim\": 6,"
                             "\"num_attention_heads\": 4, \"intermediate_size\": 29, \"num_key_value_heads\": 2,"
                             "\"n_positions\": 16, %s}",
                             keys);
    model_architecture config;
    error err;
    assert_ok(file_replace(path.text, text, strlen(text), false, &err) && architecture_read(path.text, &config, &err),
              &err);
    folder_remove(folder.text);
    free(text);
    return config;
}

static char *all_linear[] = {ADAPTER_ALL_LINEAR};

static void spread(subject *self) {
    EACH (group, &self->model->parameters.groups)
        shard_prefetch_publish(self->tape.shard_prefetch, *group);
    shard_prefetch_end_publish(self->tape.shard_prefetch);
}

static process_group *subject_open(subject *self, const trial *of, process_group_settings place) {
    device *on;
    error err;
    CHECK(device_open((device_settings){of->table, .threads = 1, .precision = precision_of(of->precision)}, &on, &err));
    self->spec.layout.sharding.replica = (parallel_rank){place.rank, place.size};
    self->model = model_new(&self->spec, on, CAPACITY, (frozen_home){0});
    parameter_store *store = &self->model->parameters;
    process_group *replicas = process_group_new(on, place);
    self->tape = (tape){on, &self->rows, true, .gradient_scale = 4,
                        .shard_prefetch = shard_prefetch_new(store, &self->model->blocks, replicas, true)};
    EACH (view, &store->views) {
        view->init = view->init == INIT_ZEROS ? INIT_NORMAL : view->init; /* a zero would stop gradients */
        weights_randomize(store, view, 1, 0.2F);
    }
    spread(self);
    parameters_allocate_gradient(store, NULL);
    optimizer_allocate(&sgd, store);
    ragged_init(&self->rows, on,
                (ragged_capacity){CAPACITY, CAPACITY, .prompt_rows = adapter_prompt_rows(&self->spec.tuning.adapter)});
    return replicas;
}

/* A pass for each of this replica's records, so that three replicas have unequal numbers. Returns the norm's term. */
static double subject_step(subject *self, int64_t number) {
    int32_t ids[RECORDS * LENGTH], records[RECORDS + 1], rows[RECORDS + 1];
    for (int32_t i = 0; i < RECORDS * LENGTH; i++)
        ids[i] = i * 7 % 37;
    for (int32_t i = 0; i <= RECORDS; i++)
        records[i] = i * LENGTH, rows[i] = i;
    const data_batch batch = {records[RECORDS], RECORDS, RECORDS,
                              records,          rows,    .arrays = {{&input_ids_array, ids}, {&labels_array, ids}}};
    parameter_store *store = &self->model->parameters;
    int64_t next = rank_first(store->sharding.replica, RECORDS);
    const int64_t end = next + rank_share(store->sharding.replica, RECORDS);
    for (bool last = false; !last;) {
        next = load_records(&causal_lm_objective, &self->tape, &batch, (batch_place){(uint64_t)number, 0}, next,
                            MIN(next + 1, end));
        last = shard_prefetch_begin_pass(self->tape.shard_prefetch, true, next < end);
        run_loaded_pass(self->model, &causal_lm_objective, &self->tape);
        shard_prefetch_end_pass(self->tape.shard_prefetch);
    }
    const double square_sum = parameters_square_sum(store);
    EACH (group, &store->groups)
        optimizer_update(&sgd, store, *group, &(optimizer_step){0.1, 0.05, .number = number});
    spread(self);
    return square_sum;
}

static double summed(process_group *replicas, double term) {
    double terms[4], sum = 0;
    all_gather_host(replicas, &term, terms, sizeof term);
    for (int rank = 0; rank < process_group_size(replicas); rank++)
        sum += terms[rank];
    return sum;
}

/* Over what `part` answers for, which over all replicas must be everything, once. */
static void check_state_slot(const subject *whole, const subject *part, process_group *replicas, state_slot which,
                             double tolerance) {
    const parameter_store *store = &part->model->parameters;
    EACH (view, &store->views) {
        const element_range own = view_own(store, view);
        CHECK(summed(replicas, (double)own.count) == (double)view_elements(view));
        if (!view_trains(view) || !own.count)
            continue;
        float *have = NEW_ARRAY(float, 2 * own.count), *want = have + own.count;
        view_fetch(store, STREAM_MAIN, view, which, own.first, own.count, have);
        view_fetch(&whole->model->parameters, STREAM_MAIN,
                   whole->model->parameters.views.items + (view - store->views.items), which, own.first, own.count,
                   want);
        device_wait(store->device, STREAM_MAIN);
        device_wait(whole->tape.device, STREAM_MAIN);
        for (int64_t i = 0; i < own.count; i++)
            CHECK(fabsf(have[i] - want[i]) <= tolerance);
        free(have);
    }
}

static void compare_with_whole(process_group_settings place, const void *context) {
    const trial *of = context;
    subject whole = {.spec = of->spec}, part = whole;
    whole.spec.layout = (model_layout){0};
    subject_open(&whole, of, (process_group_settings){.size = 1});
    process_group *replicas = subject_open(&part, of, place);
    /* A lone replica adds in the same order wherever its state lies. */
    const double tolerance = place.size == 1 ? 0 : of->precision == PRECISION_FP32 ? 1e-5 : 2e-2;
    const int64_t resting = part.tape.device->used_bytes;
    for (int64_t number = 1; number <= STEPS; number++) {
        const double want = subject_step(&whole, number), have = summed(replicas, subject_step(&part, number));
        CHECK(want > 0 && fabs(have - want) <= MAX(tolerance, 1e-6) * want);
    }
    check_state_slot(&whole, &part, replicas, SLOT_WEIGHTS, tolerance);
    check_state_slot(&whole, &part, replicas, SLOT_RULE, tolerance);
    CHECK(part.tape.device->used_bytes == resting);
    CHECK(place.size > 1 || (part.tape.flops == whole.tape.flops &&
                             parameters_hash(&part.model->parameters) == parameters_hash(&whole.model->parameters)));
}

static const char *const variants[] = {
    "\"model_type\": \"qwen3\", \"tie_word_embeddings\": true, \"attention_dropout\": 0.2",
    "\"model_type\": \"gpt2\"",
    "\"model_type\": \"bloom\", \"hidden_dropout\": 0.2, \"apply_residual_connection_post_layernorm\": true",
    "\"model_type\": \"llama\", \"mlp_bias\": true",
    "\"model_type\": \"qwen2\", \"tie_word_embeddings\": true",
};

static const char *table = "auto";

/* The other settings take turns, on cycles of lengths that share no factor. */
TEST(every_stage_and_offload_trains_as_one_process_does) {
    size_t turn = 0;
    for (int zero = 0; zero <= 3; zero++) {
        for (offload_level offload = OFFLOAD_NONE; offload <= OFFLOAD_ALL; offload++) {
            for (adapter_kind kind = ADAPTER_NONE; kind <= ADAPTER_DEEP_PROMPT; kind++, turn++) {
                model_architecture architecture = architecture_of(variants[turn % COUNT(variants)]);
                trial each = {{&architecture, .tuning.adapter = {kind, .rank = 2, .alpha = 3, .dropout = 0.2,
                                                                 .targets = {all_linear, 1, 1}, .prompt_rows = 2}},
                              table,
                              turn % 7 < 3 ? (precision_kind)(turn % 7) : PRECISION_FP32};
                each.spec.layout.sharding = (sharding){.zero = zero, offload, turn % 3 == 1 ? 2 : 0};
                each.spec.layout.savings.recomputed_layers = turn % 11 % 2 ? ALL_LAYERS : 0;
                run_forked(1 + (int)((turn + (size_t)zero) % 3), compare_with_whole, &each);
                architecture_free(&architecture);
            }
        }
    }
}

/* An argument names another kernel table. */
int main(int argc, char **argv) {
    table = argc > 1 ? argv[1] : table;
    char *keys[] = {"--optimizer=sgd", "--momentum=0.9", "--weight_decay=0.1"};
    error err;
    CHECK(options_parse((const option_group[]){{optimizer_options(), &sgd}, {0}}, COUNT(keys), keys, NULL, NULL, &err));
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_stage_and_offload_trains_as_one_process_does)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
