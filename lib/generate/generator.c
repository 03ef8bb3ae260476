#include "generate/generator.h"

#include <math.h>

#include "nn/store/shard_prefetch.h"

typedef struct {
    generation_request request;
    token_list ids;
} sequence;

struct generator {
    generator_settings settings;
    device *device;
    ragged_batch rows;
    tape tape;
    int64_t known, share; /* the first sequence's cached ids; the most logits of one rank */
    float *device_logits, *logits;
    VECTOR(sequence) sequences;
    generated_tokens made;
};

static int64_t logit_bytes(const generator *self) {
    return self->share * process_group_size(self->tape.tensor_group) * (int64_t)sizeof(float);
}

generator *generator_new(const generator_settings *settings) {
    const model *of = settings->model;
    const int64_t prompt_rows = adapter_prompt_rows(&of->tuning.adapter), tokens = prompt_rows + settings->context;
    generator *self = NEW(generator);
    self->settings = *settings;
    self->settings.vocabulary = MIN(model_outputs(of), settings->vocabulary ? settings->vocabulary : INT64_MAX);
    self->device = of->parameters.device;
    ragged_init(&self->rows, self->device, (ragged_capacity){tokens, tokens, .prompt_rows = prompt_rows});
    self->rows.caching = true;
    self->tape = (tape){self->device, &self->rows, .gradient_scale = 1};
    if (settings->lender) {
        self->tape.tensor_group = settings->lender->tensor_group;
        self->tape.shard_prefetch = settings->lender->shard_prefetch;
    }
    self->share = divide_up(model_outputs(of), process_group_size(self->tape.tensor_group));
    self->device_logits = device_take(self->device, logit_bytes(self));
    self->logits = allocate(1, (size_t)logit_bytes(self));
    return self;
}

void generator_free(generator *self) {
    if (!self)
        return;
    EACH (each, &self->sequences)
        free(each->ids.items);
    device_release(self->device, self->device_logits, logit_bytes(self));
    tape_free(&self->tape);
    ragged_free(&self->rows);
    free(self->sequences.items);
    free(self->made.items);
    free(self->logits);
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
    sequence made = {.request = *request};
    for (int64_t i = 0; i < request->count; i++)
        PUSH(&made.ids, request->ids[i]);
    PUSH(&self->sequences, made);
    return true;
}

void generator_cancel(generator *self, int64_t tag) {
    for (size_t i = 0; i < self->sequences.count; i++) {
        sequence *each = &self->sequences.items[i];
        if (each->request.tag != tag)
            continue;
        free(each->ids.items);
        memmove(each, each + 1, (--self->sequences.count - i) * sizeof *each);
        self->known = i ? self->known : 0;
        return;
    }
}

int64_t generator_unfinished(const generator *self) {
    return (int64_t)self->sequences.count;
}

bool generator_has_room(const generator *self) {
    return self->sequences.count == 0;
}

void generator_forget(generator *self) {
    CHECK(self->sequences.count == 0);
}

static void run_pass(generator *self) {
    model *of = self->settings.model;
    tape *t = &self->tape;
    const int ranks = of->output.weight->split.axis == SPLIT_NONE ? 1 : process_group_size(t->tensor_group);
    float *own = self->device_logits + (ranks > 1 ? process_group_rank(t->tensor_group) * self->share : 0);
    shard_prefetch_begin_pass(t->shard_prefetch, false, false);
    op_logits(t, blocks_forward(&of->blocks, t), &of->output, own);
    shard_prefetch_end_pass(t->shard_prefetch);
    tape_forget(t, NULL);
    if (ranks > 1)
        all_gather(t->tensor_group, STREAM_MAIN, own, self->device_logits, self->share * (int64_t)sizeof(float));
    for (parallel_rank place = {0, ranks}; place.rank < ranks; place.rank++)
        device_read(self->device, self->logits + rank_first(place, model_outputs(of)),
                    self->device_logits + place.rank * self->share,
                    rank_share(place, model_outputs(of)) * (int64_t)sizeof(float));
}

static double log_probability(const float *logits, int64_t count, int32_t id) {
    double highest = -INFINITY, sum = 0;
    for (int64_t i = 0; i < count; i++)
        highest = fmax(highest, logits[i]);
    for (int64_t i = 0; i < count; i++)
        sum += exp(logits[i] - highest);
    return logits[id] - highest - log(sum);
}

const generated_tokens *generator_step(generator *self) {
    self->made.count = 0;
    if (!self->sequences.count)
        return &self->made;
    const model *of = self->settings.model;
    sequence *first = self->sequences.items;
    const generation_request *request = &first->request;
    const int64_t count = (int64_t)first->ids.count, read = MIN(count, self->settings.context);
    if (read < count || count + self->rows.capacity.prompt_rows == of->architecture->short_positions + 1)
        self->known = 0;
    ragged_load_text(&self->rows, self->device, first->ids.items + count - read, read, self->known);
    run_pass(self);
    self->known = read;
    const int32_t id = sampling_draw(request->rules, self->logits, (int32_t)self->settings.vocabulary, &first->ids,
                                     (size_t)request->count, request->key);
    PUSH(&first->ids, id);
    const stop_reason stopped = sampling_stops_at(request->rules, id)                 ? STOP_TOKEN
                                : count + 1 - request->count == request->most_tokens  ? STOP_LENGTH
                                : count >= self->settings.context && !request->slides ? STOP_CONTEXT
                                                                                      : STOP_NONE;
    PUSH(&self->made, (generated_token){request->tag, id, stopped, log_probability(self->logits, model_outputs(of), id),
                                        self->logits});
    if (stopped)
        generator_cancel(self, request->tag);
    return &self->made;
}
