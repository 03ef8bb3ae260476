#include "generate/generator.h"

#include "generate/logits.h"
#include "generate/scheduler.h"
#include "nn/store/shard_prefetch.h"

/* A pass is long enough for the matmuls to reach their speed, and short enough not to stall the sequences that write.
 */
enum { CPU_SEQUENCES = 64, CPU_PASS_TOKENS = 512, GPU_SEQUENCES = 128, GPU_PASS_TOKENS = 2048 };
/* A trainer's ranks must all plan alike, so their cache cannot follow what memory is free. */
enum { LENT_CACHE_BYTES = 256 << 20 };

struct generator {
    generator_settings settings; /* with each default filled in */
    device *device;
    ragged_batch rows;
    tape tape;
    scheduler scheduler;
    pass_logits logits;
    sequence_list drawing; /* a sequence for each row of the logits */
    generated_tokens made;
};

static int64_t new_weights_version(void) {
    static _Atomic int64_t last;
    return ++last;
}

static int64_t spare_bytes(device *on) {
    const int64_t free_bytes =
        on->traits.has_own_memory ? device_find_room(on).bytes - on->held_bytes : memory_available_bytes();
    return on->limit_bytes > 0 ? MIN(free_bytes, on->limit_bytes - on->held_bytes) : free_bytes;
}

static generator_settings with_defaults(generator_settings settings, device *on, int64_t positions) {
    const bool is_wide = on->traits.wants_long_passes;
    const int64_t outputs = model_outputs(settings.model);
    settings.vocabulary = settings.vocabulary ? MIN(settings.vocabulary, outputs) : outputs;
    if (!settings.most_sequences)
        settings.most_sequences = is_wide ? GPU_SEQUENCES : CPU_SEQUENCES;
    if (!settings.pass_tokens)
        settings.pass_tokens =
            MAX(MIN(is_wide ? GPU_PASS_TOKENS : CPU_PASS_TOKENS, settings.most_sequences * positions),
                settings.most_sequences);
    settings.most_sequences = MIN(settings.most_sequences, settings.pass_tokens);
    if (!settings.cache_bytes)
        settings.cache_bytes = settings.lender ? LENT_CACHE_BYTES : spare_bytes(on) / 2;
    return settings;
}

generator *generator_new(const generator_settings *given) {
    const model *of = given->model;
    CHECK(given->context > 0 && !of->architecture->is_encoder && !of->layout.layers_are_remote);
    const int64_t prompt_rows = adapter_prompt_rows(&of->tuning.adapter), positions = prompt_rows + given->context;
    generator *self = NEW(generator);
    device *on = self->device = of->parameters.device;
    self->settings = with_defaults(*given, on, positions);
    const int64_t sequences = self->settings.most_sequences, tokens = self->settings.pass_tokens;
    const int64_t kept = MAX(sequences / 4, 3);
    ragged_init(&self->rows, on, (ragged_capacity){tokens, positions, .prompt_rows = prompt_rows});
    self->tape = (tape){on, &self->rows, .gradient_scale = 1, .weights_version = new_weights_version()};
    if (given->lender) {
        self->tape.tensor_group = given->lender->tensor_group;
        self->tape.shard_prefetch = given->lender->shard_prefetch;
    }
    pass_logits_init(&self->logits, of, &self->tape, sequences);
    const kv_cache_sizes sizes = {sequences + kept, positions, tokens, self->settings.cache_bytes};
    self->scheduler = (scheduler){.cache = kv_cache_new(&of->cache, on, sizes),
                                  .context = given->context,
                                  .prompt_rows = prompt_rows,
                                  .short_positions = of->architecture->short_positions,
                                  .most_sequences = sequences,
                                  .most_kept = kept,
                                  .pass_tokens = tokens};
    return self;
}

void generator_free(generator *self) {
    if (!self)
        return;
    scheduler_free(&self->scheduler);
    kv_cache_free(self->scheduler.cache);
    pass_logits_free(&self->logits);
    tape_free(&self->tape);
    ragged_release(&self->rows, self->device);
    free(self->drawing.items);
    free(self->made.items);
    free(self);
}

bool generator_submit(generator *self, const generation_request *request, error *err) {
    const int64_t vocabulary = self->settings.model->architecture->vocabulary;
    CHECK(request->most_tokens > 0);
    if (request->count == 0)
        return fail(err, ERR_INPUT, "the prompt has no tokens");
    if (request->count > self->settings.context)
        return fail(err, ERR_INPUT, "the prompt has %" PRId64 " tokens, and the model reads at most %" PRId64,
                    request->count, self->settings.context);
    for (const int32_t *id = request->ids; id < request->ids + request->count; id++)
        if (*id < 0 || *id >= vocabulary)
            return fail(err, ERR_INPUT, "the prompt has the token id %d, outside the model's vocabulary of %" PRId64,
                        *id, vocabulary);
    if (self->settings.lender && !generator_unfinished(self)) /* the trainer may have taken steps */
        generator_forget(self);
    scheduler_add(&self->scheduler, request);
    return true;
}

void generator_cancel(generator *self, int64_t tag) {
    EACH (each, &self->scheduler.sequences) {
        if ((*each)->request.tag == tag) {
            scheduler_finish(&self->scheduler, *each);
            return;
        }
    }
}

int64_t generator_unfinished(const generator *self) {
    return (int64_t)self->scheduler.sequences.count;
}

bool generator_has_room(const generator *self) {
    return generator_unfinished(self) < self->settings.most_sequences;
}

void generator_forget(generator *self) {
    self->tape.weights_version = new_weights_version();
    CHECK(!generator_unfinished(self));
    scheduler_forget(&self->scheduler);
}

static void run_pass(generator *self) {
    scheduler *plan = &self->scheduler;
    tape *t = &self->tape;
    self->drawing.count = 0;
    for (size_t i = 0; i < plan->pieces.count; i++)
        if (plan->pieces.items[i].is_target)
            PUSH(&self->drawing, plan->planned.items[i]);
    plan->pieces.items[0].is_target |= !self->drawing.count; /* no block runs in a pass without a target */
    kv_cache_load(plan->cache, &self->rows, plan->pieces.items, plan->texts.items, (int64_t)plan->pieces.count);
    shard_prefetch_begin_pass(t->shard_prefetch, false, false);
    tensor *x = blocks_forward(&self->settings.model->blocks, t);
    if (self->drawing.count)
        pass_logits_compute(&self->logits, t, x);
    shard_prefetch_end_pass(t->shard_prefetch);
    tape_forget(t, NULL);
}

static stop_reason reason_to_stop(const generator *self, const sequence *of, int32_t id) {
    const int64_t count = (int64_t)of->ids.count;
    if (sampling_stops_at(of->request.rules, id))
        return STOP_TOKEN;
    if (count - of->request.count + 1 == of->request.most_tokens)
        return STOP_LENGTH;
    return count >= self->settings.context && !of->request.slides ? STOP_CONTEXT : STOP_NONE;
}

static generated_token draw(const generator *self, int64_t row) {
    const sequence *of = self->drawing.items[row];
    const generation_request *request = &of->request;
    const float *logits = self->logits.values + row * self->logits.outputs;
    const int32_t id = sampling_draw(request->rules, logits, (int32_t)self->settings.vocabulary, &of->ids,
                                     (size_t)request->count, request->key);
    return (generated_token){request->tag, id, reason_to_stop(self, of, id),
                             pass_logits_log_probability(&self->logits, row, id), logits};
}

const generated_tokens *generator_step(generator *self) {
    self->made.count = 0;
    if (!generator_unfinished(self))
        return &self->made;
    scheduler_plan(&self->scheduler);
    run_pass(self);
    scheduler_advance(&self->scheduler);
    const int64_t rows = (int64_t)self->drawing.count;
    RESERVE(&self->made, (size_t)rows);
    self->made.count = (size_t)rows;
#pragma omp parallel for schedule(dynamic) num_threads(self->logits.host->settings.threads) if (rows > 1)
    for (int64_t row = 0; row < rows; row++)
        self->made.items[row] = draw(self, row);
    for (int64_t row = 0; row < rows; row++) {
        PUSH(&self->drawing.items[row]->ids, self->made.items[row].id);
        if (self->made.items[row].stopped)
            scheduler_finish(&self->scheduler, self->drawing.items[row]);
    }
    return &self->made;
}
