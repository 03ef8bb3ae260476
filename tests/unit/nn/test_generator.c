/* The generation engine, on a tiny model of each kind. With the argument `cuda` it takes that table instead. */
#include "tests/unit/unit.h"

#include <math.h>

#include "base/random.h"
#include "generate/generator.h"
#include "nn/store/shard_prefetch.h"
#include "nn/store/weights.h"
#include "tests/unit/forked.h"
#include "tests/unit/nn/passes.h"

enum { VOCABULARY = 37, CONTEXT = 112, PROMPT_ROWS = 3, REQUESTS = 9, NEW_TOKENS = 7 };

typedef struct {
    const char *keys;
    adapter_kind adapter;
    bool has_delta_rule; /* which trains in chunks, and generates token by token */
    bool has_dora;
} family;

#define GROUPED "\"num_key_value_heads\": 2, \"head_dim\": 8, "
static const family llama = {GROUPED "\"model_type\": \"llama\"", .adapter = ADAPTER_NONE};
static const family windowed = {GROUPED "\"model_type\": \"mistral\", \"sliding_window\": 9", .adapter = ADAPTER_NONE};
static const family qwen3_5 = {GROUPED "\"model_type\": \"qwen3_5_text\", \"full_attention_interval\": 2,"
                                       "\"linear_num_key_heads\": 2, \"linear_num_value_heads\": 4,"
                                       "\"linear_key_head_dim\": 8, \"linear_value_head_dim\": 5",
                               ADAPTER_NONE, .has_delta_rule = true};
static const family *const families[] = {
    &llama,
    &windowed,
    &qwen3_5,
    &(family){"\"model_type\": \"llama\", \"num_key_value_heads\": 1, \"head_dim\": 32", .adapter = ADAPTER_LORA},
    &(family){GROUPED "\"model_type\": \"qwen3\"", ADAPTER_LORA, .has_dora = true},
    &(family){"\"model_type\": \"gpt2\"", .adapter = ADAPTER_PROMPT},
    &(family){"\"model_type\": \"bloom\"", .adapter = ADAPTER_DEEP_PROMPT},
    &(family){GROUPED "\"model_type\": \"gemma2\", \"sliding_window\": 40, \"attn_logit_softcapping\": 2,"
                      "\"final_logit_softcapping\": 3, \"query_pre_attn_scalar\": 8",
              .adapter = ADAPTER_NONE},
    &(family){GROUPED "\"model_type\": \"gemma4_text\", \"global_head_dim\": 16, \"sliding_window\": 9,"
                      "\"num_hidden_layers\": 4, \"num_kv_shared_layers\": 2, \"hidden_size_per_layer_input\": 4,"
                      "\"vocab_size_per_layer_input\": 37, \"rms_norm_eps\": 0.3, \"layer_types\":"
                      "[\"sliding_attention\", \"full_attention\", \"sliding_attention\", \"full_attention\"]",
              .adapter = ADAPTER_NONE},
    &(family){GROUPED "\"model_type\": \"gpt_oss\", \"sliding_window\": 33, \"num_local_experts\": 4,"
                      "\"num_experts_per_tok\": 2",
              .adapter = ADAPTER_NONE},
    &(family){"\"model_type\": \"lfm2\", \"num_key_value_heads\": 2, \"full_attn_idxs\": [1], \"conv_bias\": true,"
              "\"block_auto_adjust_ff_dim\": false",
              .adapter = ADAPTER_PROMPT},
    /* The requests of 44 ids become long records on the way. */
    &(family){"\"model_type\": \"phi3\", \"original_max_position_embeddings\": 46, \"rope_scaling\": {\"type\":"
              "\"longrope\", \"short_factor\": [1, 1.1, 1.2, 1.3], \"long_factor\": [1.5, 2, 3, 4]}",
              .adapter = ADAPTER_NONE},
};

static const char *table = "auto";

static model_architecture architecture_of(const family *kind) {
    const file_path folder = scratch_folder(), path = path_join(folder.text, "config.json");
    char *text =
        text_format("{\"vocab_size\": %d, \"hidden_size\": 32, \"num_hidden_layers\": 2, \"pad_token_id\": null,"
                    "\"num_attention_heads\": 4, \"intermediate_size\": 48, \"max_position_embeddings\": %d, %s}",
                    VOCABULARY, CONTEXT + PROMPT_ROWS, kind->keys);
    json_t *keys = json_loads(text, 0, NULL); /* a later key replaces an earlier one */
    model_architecture found;
    error err;
    assert_int_equal(json_dump_file(keys, path.text, 0), 0);
    assert_ok(architecture_read(path.text, &found, &err), &err);
    folder_remove(folder.text);
    json_decref(keys);
    free(text);
    return found;
}

static model *model_on(const model_architecture *architecture, const family *kind, device_settings settings,
                       model_layout layout) {
    static char *all_linear[] = {ADAPTER_ALL_LINEAR};
    const model_tuning tuning = {.adapter = {kind->adapter, .dora = kind->has_dora, .rank = 2, .alpha = 3,
                                             .targets = {all_linear, 1, 1}, .prompt_rows = PROMPT_ROWS}};
    device *on;
    error err;
    CHECK(device_open(settings, &on, &err));
    model *made = model_new(&(model_spec){architecture, tuning, layout}, on, CONTEXT + PROMPT_ROWS, (frozen_home){0});
    EACH (view, &made->parameters.views) {
        view->init = view->init == INIT_ZEROS ? INIT_NORMAL : view->init;
        weights_randomize(&made->parameters, view, 1, 0.2F);
    }
    return made;
}

static void model_close(model *self) {
    device *on = self->parameters.device;
    model_free(self);
    device_free(on);
}

typedef struct {
    int64_t prompt_count, made;
    double log_probabilities[NEW_TOKENS];
    int32_t ids[CONTEXT + NEW_TOKENS];
    float logits[NEW_TOKENS][VOCABULARY];
    stop_reason stopped;
} answer;

static const sampling drawn = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};

/* The first `common` ids are those of every prompt, and the rest are its own. */
static answer prompt_of(int64_t count, int64_t common, uint64_t own) {
    answer made = {.prompt_count = count};
    for (int64_t i = 0; i < count; i++)
        made.ids[i] = (int32_t)(random_bits(i < common ? 0 : own + 1, (uint64_t)i) % VOCABULARY);
    return made;
}

/* Equal prompts, one within another, and some that part at a page's edge, within a page, or at once. */
static void make_prompts(answer *all) {
    static const int64_t shapes[REQUESTS][2] = {{70, 70}, {70, 70}, {1, 0},   {44, 44}, {100, 64},
                                                {29, 0},  {44, 40}, {60, 40}, {33, 32}};
    for (uint64_t i = 0; i < REQUESTS; i++)
        all[i] = prompt_of(shapes[i][0], shapes[i][1], i);
}

static generation_request request_for(const answer *of, int64_t tag) {
    return (generation_request){tag, of->ids, of->prompt_count, NEW_TOKENS - tag % 3, &drawn, .key = (uint64_t)tag};
}

static void step(generator *engine, answer *all) {
    const generated_tokens *made = generator_step(engine);
    EACH (token, made) {
        answer *own = &all[token->tag];
        CHECK(!own->stopped && own->made < NEW_TOKENS);
        memcpy(own->logits[own->made], token->logits, sizeof own->logits[0]);
        own->log_probabilities[own->made] = token->log_probability;
        own->ids[own->prompt_count + own->made++] = token->id;
        own->stopped = token->stopped;
    }
}

static void submit(generator *engine, generation_request request) {
    error err;
    CHECK(generator_submit(engine, &request, &err));
}

static void finish(generator *engine, answer *all) {
    while (generator_unfinished(engine))
        step(engine, all);
}

static void answer_together(generator_settings settings, answer *all, int64_t first, int64_t end) {
    settings.context = CONTEXT;
    generator *engine = generator_new(&settings);
    for (int64_t tag = first; tag < end; tag++)
        submit(engine, request_for(&all[tag], tag));
    finish(engine, all);
    generator_free(engine);
}

static bool answers_agree(const answer *a, const answer *b, float tolerance) {
    bool agree = a->made == b->made && a->stopped == b->stopped && memcmp(a->ids, b->ids, sizeof a->ids) == 0;
    for (int64_t at = 0; at < a->made * VOCABULARY; at++)
        agree &= fabsf(a->logits[at / VOCABULARY][at % VOCABULARY] - b->logits[at / VOCABULARY][at % VOCABULARY]) <=
                 tolerance;
    return agree;
}

/* A cache of one byte holds one context and no more, so sequences wait and are preempted. */
TEST(a_sequence_has_the_same_logits_whatever_it_is_batched_with) {
    static const generator_settings crowds[] = {
        {.most_sequences = 0}, {.most_sequences = 4, .pass_tokens = 13}, {.pass_tokens = 64, .cache_bytes = 1}};
    error err;
    const bool on_cuda = text_equal(table, "cuda");
    for (size_t i = 0; i < COUNT(families); i++) {
        model_architecture architecture = architecture_of(families[i]);
        model *lone = model_on(&architecture, families[i], (device_settings){"auto", .threads = 1}, (model_layout){0});
        model *other = model_on(&architecture, families[i], (device_settings){table, .threads = 1 + (i % 4 == 0) * 2},
                                (model_layout){0});
        answer alone[REQUESTS], together[REQUESTS];
        make_prompts(alone);
        for (int64_t tag = 0; tag < REQUESTS; tag++)
            answer_together((generator_settings){lone, .most_sequences = 1}, alone, tag, tag + 1);
        for (size_t crowd = 0; crowd < (on_cuda ? 1 : COUNT(crowds)); crowd++) {
            generator_settings settings = crowds[crowd];
            settings.model = other;
            make_prompts(together);
            answer_together(settings, together, 0, REQUESTS);
            for (int64_t tag = 0; tag < REQUESTS; tag++)
                assert_ok(answers_agree(&alone[tag], &together[tag], on_cuda ? 1e-4F : 0) ||
                              fail(&err, ERR_SYSTEM, "%s: request %d differs in crowd %zu", architecture.family->type,
                                   (int)tag, crowd),
                          &err);
        }
        model_close(other);
        model_close(lone);
        architecture_free(&architecture);
    }
}

static void check_random_crowd(model *of, uint64_t seed) {
    enum { COUNT = 10 };
#define PICK(site, count) ((int64_t)(random_bits(seed, site) % (count)))
    generator *engine = generator_new(&(generator_settings){of, CONTEXT, .most_sequences = 1 + PICK(0, 8),
                                                            .pass_tokens = 1 + PICK(1, 90),
                                                            .cache_bytes = 1 + PICK(2, 3) * PICK(3, 60000)});
    answer alone[COUNT], together[COUNT];
    for (uint64_t tag = 0; tag < COUNT; tag++) {
        alone[tag] = together[tag] = prompt_of(1 + PICK(10 + tag, CONTEXT), PICK(30 + tag, 150), tag % 4);
        answer_together((generator_settings){of, .most_sequences = 1}, alone, (int64_t)tag, (int64_t)tag + 1);
        submit(engine, request_for(&together[tag], (int64_t)tag));
        for (int64_t steps = PICK(50 + tag, 4); steps > 0; steps--)
            step(engine, together);
    }
    const int64_t cancelled = PICK(4, COUNT);
#undef PICK
    generator_cancel(engine, cancelled);
    finish(engine, together);
    for (int64_t tag = 0; tag < COUNT; tag++)
        assert_true(tag == cancelled || answers_agree(&alone[tag], &together[tag], 0));
    generator_free(engine);
}

TEST(so_it_has_under_any_sizes_and_arrivals) {
    for (size_t i = 0; i < COUNT(families); i++) {
        model_architecture architecture = architecture_of(families[i]);
        model *of = model_on(&architecture, families[i], (device_settings){"auto", .threads = 1}, (model_layout){0});
        for (uint64_t round = 0; round < 2; round++)
            check_random_crowd(of, round * COUNT(families) + i);
        model_close(of);
        architecture_free(&architecture);
    }
}

/* Of the last of `count` ids, from a training pass over all of them. */
static double trained_log_probability(model *of, const int32_t *ids, int32_t count) {
    const int64_t tokens = CONTEXT + PROMPT_ROWS;
    ragged_batch rows;
    tape t = {of->parameters.device, &rows, .gradient_scale = 1};
    ragged_init(&rows, t.device,
                (ragged_capacity){tokens, tokens, .prompt_rows = adapter_prompt_rows(&of->tuning.adapter)});
    const data_batch batch = {
        count - 1, 1, 1, (int32_t[]){0, count - 1}, (int32_t[]){0, 1}, .arrays = {{&input_ids_array, ids}}};
    batch_targets targets = {0};
    targets_add(&targets, count - 2, ids[count - 1], 1);
    targets_end_record(&targets);
    ragged_load(&rows, t.device, &batch, &targets, (batch_place){0}, 0, 1);
    run_loaded_pass(of, usual_objective(of), &t);
    const softmax_statistics found = rows.statistics[0];
    targets_free(&targets);
    tape_free(&t);
    ragged_release(&rows, t.device);
    return (double)found.label_logit - found.highest - log((double)found.sum);
}

TEST(log_probabilities_have_the_bits_of_a_training_pass) {
    static const char *const tables[] = {"auto", "sse2", "auto"};
    error err;
    for (size_t i = 0; i < COUNT(families) * COUNT(tables); i++) {
        const family *kind = families[i / COUNT(tables)];
        const precision_kind precision =
            i % COUNT(tables) == 2 && !kind->has_delta_rule ? PRECISION_BF16 : PRECISION_FP32;
        model_architecture architecture = architecture_of(kind);
        model *of = model_on(&architecture, kind,
                             (device_settings){tables[i % COUNT(tables)], 1, .precision = precision_of(precision)},
                             (model_layout){0});
        answer all[REQUESTS];
        make_prompts(all);
        answer_together((generator_settings){of, .pass_tokens = 50}, all, 2, 5);
        for (const answer *each = all + 2; each < all + 5; each++) {
            for (int64_t at = 0; at < each->made; at += 2) {
                const double wanted = trained_log_probability(of, each->ids, (int32_t)(each->prompt_count + at + 1));
                assert_ok(fabs(each->log_probabilities[at] - wanted) <= (kind->has_delta_rule ? 1e-5 : 0) ||
                              fail(&err, ERR_SYSTEM, "%s: %.9g is not %.9g", architecture.family->type,
                                   each->log_probabilities[at], wanted),
                          &err);
            }
        }
        model_close(of);
        architecture_free(&architecture);
    }
}

/* ---- What is computed ---- */

static void (*real_rope)(device *, const rope_args *);
static int64_t rotated_rows;

static void counted_rope(device *on, const rope_args *args) {
    rotated_rows += args->rows;
    real_rope(on, args);
}

typedef struct {
    model_architecture architecture;
    model *model;
    generator *engine;
    int64_t rotations; /* of each token */
} fixture;

static fixture *fixture_new(const family *kind, generator_settings settings) {
    fixture *f = NEW(fixture);
    f->architecture = architecture_of(kind);
    settings.model = f->model =
        model_on(&f->architecture, kind, (device_settings){"auto", .threads = 1}, (model_layout){0});
    settings.context = settings.context ? settings.context : CONTEXT;
    f->engine = generator_new(&settings);
    f->rotations = kind->has_delta_rule ? 1 : 2;
    real_rope = f->model->parameters.device->kernels.rope;
    f->model->parameters.device->kernels.rope = counted_rope;
    return f;
}

static void fixture_free(fixture *f) {
    generator_free(f->engine);
    model_close(f->model);
    architecture_free(&f->architecture);
    free(f);
}

/* How many tokens the model reads to give each of the prompts one more. */
static int64_t tokens_read(fixture *f, answer *all, int64_t count) {
    rotated_rows = 0;
    for (int64_t tag = 0; tag < count; tag++)
        submit(f->engine, (generation_request){tag, all[tag].ids, all[tag].prompt_count, 1, .rules = &drawn});
    finish(f->engine, all);
    return rotated_rows / f->rotations;
}

TEST(a_common_prompt_is_read_once) {
    const family *const kinds[] = {&llama, &windowed, &qwen3_5};
    for (size_t i = 0; i < COUNT(kinds); i++) {
        fixture *f = fixture_new(kinds[i], (generator_settings){.most_sequences = 2});
        answer all[REQUESTS];
        for (uint64_t tag = 0; tag < REQUESTS; tag++) /* more than are active at once */
            all[tag] = prompt_of(100, 50, tag), all[tag].ids[50] = (int32_t)tag;
        assert_int_equal(tokens_read(f, all, REQUESTS), 50 + REQUESTS * 50);

        answer turn = prompt_of(110, 0, 99); /* as a chat's next one */
        memcpy(turn.ids, all[REQUESTS - 1].ids, 101 * sizeof *turn.ids);
        assert_int_equal(tokens_read(f, &turn, 1), 10);

        generator_forget(f->engine);
        for (uint64_t tag = 0; tag < REQUESTS; tag++)
            all[tag] = prompt_of(100, 100, tag);
        assert_int_equal(tokens_read(f, all, REQUESTS), 99 + REQUESTS);
        fixture_free(f);
    }
}

TEST(a_lenders_weights_may_change_between_requests) {
    fixture *f = fixture_new(&llama, (generator_settings){.lender = &(tape){0}});
    for (int round = 0; round < 2; round++) {
        answer one = prompt_of(50, 0, 0);
        assert_int_equal(tokens_read(f, &one, 1), 50);
    }
    fixture_free(f);
}

TEST(a_stopped_sequences_place_goes_to_the_next) {
    fixture *f = fixture_new(&llama, (generator_settings){.most_sequences = 2});
    answer all[4];
    for (int64_t tag = 0; tag < 4; tag++) {
        all[tag] = prompt_of(5, 0, (uint64_t)tag);
        assert_int_equal(generator_has_room(f->engine), tag < 2);
        submit(f->engine, (generation_request){tag, all[tag].ids, 5, tag == 1 ? 1 : NEW_TOKENS, .rules = &drawn});
    }
    step(f->engine, all);
    step(f->engine, all);
    generator_cancel(f->engine, 0);
    generator_cancel(f->engine, 1);
    step(f->engine, all);
    const int64_t made[] = {2, 1, 2, 1};
    for (int64_t tag = 0; tag < 4; tag++) {
        assert_int_equal(all[tag].made, made[tag]);
        assert_int_equal(all[tag].stopped, tag == 1 ? STOP_LENGTH : STOP_NONE);
    }
    fixture_free(f);
}

TEST(a_sequence_stops_at_a_stop_id_or_a_full_context_unless_it_slides) {
    enum { SHORT = 10 };
    fixture *f = fixture_new(&llama, (generator_settings){.context = SHORT});
    answer all[] = {prompt_of(8, 8, 0), prompt_of(8, 8, 0), prompt_of(8, 8, 0), prompt_of(SHORT, 0, 0)};
    const sampling greedy = {.repetition_penalty = 1};
    submit(f->engine, (generation_request){0, all[0].ids, 8, NEW_TOKENS, .rules = &greedy});
    submit(f->engine, (generation_request){1, all[1].ids, 8, NEW_TOKENS, &greedy, .slides = true});
    finish(f->engine, all);
    assert_true(all[0].made == 3 && all[0].stopped == STOP_CONTEXT);
    assert_true(all[1].made == NEW_TOKENS && all[1].stopped == STOP_LENGTH);

    const sampling stopping = {.repetition_penalty = 1, .stop_ids = {all[0].ids + 8, 1, 1}};
    memcpy(all[3].ids, all[1].ids + 8 + NEW_TOKENS - 1 - SHORT, SHORT * sizeof(int32_t));
    generator_forget(f->engine);
    submit(f->engine, (generation_request){2, all[2].ids, 8, NEW_TOKENS, .rules = &stopping});
    submit(f->engine, (generation_request){3, all[3].ids, SHORT, 1, .rules = &greedy});
    finish(f->engine, all);
    assert_true(all[2].made == 1 && all[2].stopped == STOP_TOKEN);
    assert_memory_equal(all[3].logits[0], all[1].logits[NEW_TOKENS - 1], sizeof all[3].logits[0]);

    error err;
    generation_request bad = {4, (int32_t[SHORT + 1]){VOCABULARY}, 0, 1, .rules = &greedy};
    assert_refused(generator_submit(f->engine, &bad, &err), &err, "no tokens");
    bad.count = SHORT + 1;
    assert_refused(generator_submit(f->engine, &bad, &err), &err, "reads at most 10");
    bad.count = 1;
    assert_refused(generator_submit(f->engine, &bad, &err), &err, "outside the model's vocabulary");
    fixture_free(f);
}

/* The cache has room for the prompts, and not for what they grow to. */
TEST(a_preempted_sequence_goes_on_with_the_same_tokens) {
    enum { COUNT = 3, LONG = 100 };
    int32_t made[2][COUNT][LONG];
    int64_t read[2];
    for (int is_small = 0; is_small < 2; is_small++) {
        fixture *f = fixture_new(&llama, (generator_settings){.cache_bytes = is_small});
        int64_t counts[COUNT] = {0};
        rotated_rows = 0;
        for (int32_t tag = 0; tag < COUNT; tag++)
            submit(f->engine, (generation_request){tag, &tag, 1, LONG, &drawn, .key = (uint64_t)tag});
        while (generator_unfinished(f->engine)) {
            const generated_tokens *tokens = generator_step(f->engine);
            EACH (token, tokens)
                made[is_small][token->tag][counts[token->tag]++] = token->id;
        }
        read[is_small] = rotated_rows / f->rotations;
        fixture_free(f);
    }
    assert_true(read[0] == COUNT * LONG && read[1] > read[0]);
    assert_memory_equal(made[0], made[1], sizeof made[0]);
}

static int64_t bytes_of_generator(const family *kind, generator_settings settings) {
    fixture *f = fixture_new(kind, settings);
    answer one = prompt_of(50, 0, 0);
    tokens_read(f, &one, 1);
    device *on = f->model->parameters.device;
    const int64_t before = on->used_bytes;
    settings.model = f->model;
    generator *second = generator_new(&settings);
    const int64_t bytes = on->used_bytes - before;
    generator_free(second);
    assert_int_equal(on->used_bytes, before);
    fixture_free(f);
    return bytes;
}

TEST(the_cache_keeps_to_its_bytes_and_a_window_needs_few) {
    enum { TOKEN_BYTES = 2 * 2 * 16 * 4, LONG = 1 << 14, OTHER_BYTES = 200000 };
    generator_settings settings = {.context = LONG, .most_sequences = 4, .pass_tokens = 64};
    assert_true(bytes_of_generator(&llama, settings) > 4 * LONG * TOKEN_BYTES);
    assert_true(bytes_of_generator(&windowed, settings) < 1000 * TOKEN_BYTES);
    settings.cache_bytes = 2 * LONG * TOKEN_BYTES;
    assert_in_range(bytes_of_generator(&llama, settings), settings.cache_bytes * 3 / 4,
                    settings.cache_bytes + OTHER_BYTES);
}

/* ---- A trainer's model ---- */

typedef struct {
    const model_architecture *architecture;
    const family *kind;
    bool is_split; /* else it is sharded by ZeRO 3 */
    answer expected[REQUESTS];
} lent_case;

static void generate_as_rank(process_group_settings place, const void *context) {
    const lent_case *c = context;
    const parallel_rank own = {place.rank, place.size};
    const model_layout layout =
        c->is_split ? (model_layout){.tensor = own} : (model_layout){.sharding = {own, .zero = 3}};
    model *of = model_on(c->architecture, c->kind, (device_settings){"auto", .threads = 1}, layout);
    process_group *ranks = process_group_new(of->parameters.device, place);
    const tape lender = {.tensor_group = c->is_split ? ranks : NULL,
                         .shard_prefetch =
                             shard_prefetch_new(&of->parameters, &of->blocks, c->is_split ? NULL : ranks, false)};
    CHECK(c->is_split || lender.shard_prefetch);
    answer all[REQUESTS];
    make_prompts(all);
    answer_together((generator_settings){of, .pass_tokens = 40, .lender = &lender}, all, 0, 4);
    for (int64_t tag = 0; tag < 4; tag++)
        CHECK(answers_agree(&all[tag], &c->expected[tag], c->is_split ? 1e-4F : 0));
}

TEST(split_and_sharded_models_generate_as_a_whole_one) {
    model_architecture architecture = architecture_of(&qwen3_5);
    model *whole = model_on(&architecture, &qwen3_5, (device_settings){"auto", .threads = 1}, (model_layout){0});
    lent_case c = {&architecture, .kind = &qwen3_5};
    make_prompts(c.expected);
    answer_together((generator_settings){.model = whole}, c.expected, 0, 4);
    for (int is_split = 0; is_split < 2; is_split++) {
        c.is_split = is_split;
        run_forked(2, generate_as_rank, &c);
    }
    model_close(whole);
    architecture_free(&architecture);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(split_and_sharded_models_generate_as_a_whole_one), /* it forks, so before any thread starts */
        cmocka_unit_test(a_sequence_has_the_same_logits_whatever_it_is_batched_with),
        cmocka_unit_test(so_it_has_under_any_sizes_and_arrivals),
        cmocka_unit_test(log_probabilities_have_the_bits_of_a_training_pass),
        cmocka_unit_test(a_common_prompt_is_read_once),
        cmocka_unit_test(a_lenders_weights_may_change_between_requests),
        cmocka_unit_test(a_stopped_sequences_place_goes_to_the_next),
        cmocka_unit_test(a_sequence_stops_at_a_stop_id_or_a_full_context_unless_it_slides),
        cmocka_unit_test(a_preempted_sequence_goes_on_with_the_same_tokens),
        cmocka_unit_test(the_cache_keeps_to_its_bytes_and_a_window_needs_few),
    };
    if (argc > 1) {
        table = argv[1];
        cmocka_set_test_filter("a_sequence_has_the_same_logits_*");
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
