/* trainer.sample_prompts: the model's greedy answers to a few prompts, which are recorded at each evaluation. They come
 * from the weights that train, between two steps, and change nothing that a step reads. */
#pragma once

#include "base/options.h"
#include "generate/generator.h"
#include "wire/stage.h"

typedef struct {
    const char *prompts, *system;
    int64_t tokens;
} sample_settings;

extern const option sample_options[];
bool samples_check(const sample_settings *settings, error *err);

/* All that the memory of sampling depends on. Zeroed, there is no sampling. */
typedef struct {
    int64_t count, context;
} sample_shape;

/* Zeroed, it has no prompts. */
typedef struct {
    sample_shape shape;
    json_t *prompts;
    token_list *ids; /* by prompt */
    int64_t most_tokens;
    const tokenizer *tokenizer;
    sampling rules;
} samples;

typedef struct {
    const tokenizer *tokenizer;  /* borrowed from then on */
    bool are_chats;              /* the prompts are what a user says, and not texts to continue */
    int64_t vocabulary, context; /* the model's */
    token_list stop_ids;         /* of its generation settings; taken over */
} sample_reading;

bool samples_open(samples *self, const sample_settings *settings, sample_reading how, error *err);

/* A new list with the fields of a `sample` record for each prompt. Where `lender` has process groups, all their ranks
 * must call it. */
json_t *samples_answer(const samples *self, model *of, const tape *lender, stage *owner, int64_t step);
/* Takes the same memory, on a counting device. */
void samples_rehearse(sample_shape shape, model *of, const tape *lender);
