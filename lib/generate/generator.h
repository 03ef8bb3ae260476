/* The generation engine: it continues many sequences at once, on a model that it borrows.
 *
 *     generator *g = generator_new(&(generator_settings){.model = model, .context = 2048});
 *     generator_submit(g, &(generation_request){.tag = 7, .ids = ids, .count = count, .most_tokens = 100,
 *                                               .rules = &rules, .key = random_key(seed, "generate")}, &err);
 *     while (generator_unfinished(g)) {
 *         const generated_tokens *made = generator_step(g);
 *         EACH (token, made)
 *             ...
 *     }
 *
 * Requests start in the order of their submission, as room becomes free. On a CPU, a sequence's logits and tokens
 * follow from its own request alone, whatever else is under way. */
#pragma once

#include "generate/sampling.h"
#include "models/model.h"

typedef struct generator generator;

typedef struct {
    model *model;       /* a language model with all its layers here. Its weights are only read */
    int64_t context;    /* the most ids of a sequence: at most model_new's `positions`, less a tuned prompt's rows */
    int64_t vocabulary; /* ids from here on are never drawn, since the tokenizer lacks them; 0 for the model's */
    /* Each of these three may be 0, for what suits the device. */
    int64_t most_sequences; /* under way at once */
    int64_t pass_tokens;    /* in one forward pass. With a trainer's own capacity, both use the same buffers */
    int64_t cache_bytes;    /* the most for the KV cache, if that holds one whole context. It is half of what is free,
                             * or with a `lender` 256 MiB */
    /* A live trainer's tape, for its tensor-parallel group and its shard prefetch; or NULL. Between the trainer's
     * passes, all its ranks and replicas must then make the same calls here, and all get the same tokens. */
    const tape *lender;
} generator_settings;

/* Takes its memory from the model's device, which may be a counting one. */
generator *generator_new(const generator_settings *settings);
void generator_free(generator *self);

typedef struct {
    int64_t tag;        /* the caller's name for it, which no other unfinished request has */
    const int32_t *ids; /* the prompt, which is copied */
    int64_t count;
    int64_t most_tokens;   /* to add; at least 1 */
    const sampling *rules; /* borrowed until the sequence has stopped */
    uint64_t key;          /* of its random numbers; see base/random.h */
    /* With a full context it goes on from its last `context` ids, which takes a pass over all of them for each token.
     * Otherwise it stops there. */
    bool slides;
} generation_request;

/* Refuses a prompt that is empty, is longer than the context, or has an id outside the model's vocabulary. */
bool generator_submit(generator *self, const generation_request *request, error *err);
/* Drops a request, which then gives no more tokens. A tag that has stopped, or is unknown, is passed over. */
void generator_cancel(generator *self, int64_t tag);
/* How many requests are waiting or under way. */
int64_t generator_unfinished(const generator *self);
/* Whether another request could start at once. A caller with many submits only while this holds. */
bool generator_has_room(const generator *self);

typedef enum {
    STOP_NONE,    /* more will follow */
    STOP_TOKEN,   /* `id` is one of the rules' stop ids, and no part of the text */
    STOP_LENGTH,  /* it is the last of `most_tokens` */
    STOP_CONTEXT, /* the model has no position left to read it at */
} stop_reason;

typedef struct {
    int64_t tag;
    int32_t id;
    stop_reason stopped;
    double log_probability; /* under the model's own softmax, before the temperature and every other rule */
    const float *logits;    /* that it was drawn from, [model_outputs] */
} generated_token;

typedef VECTOR(generated_token) generated_tokens;

/* One forward pass. It gives at most one token for each sequence, and none for one that is still reading its prompt.
 * The result lasts until the next step; generator_submit and generator_cancel leave it as it is. */
const generated_tokens *generator_step(generator *self);

/* The cache outlives a request, so that a chat's next turn does not read the earlier ones again. After the model's
 * weights have changed, call this with nothing unfinished. With a `lender`, that happens by itself whenever a request
 * is submitted while none is unfinished. */
void generator_forget(generator *self);
