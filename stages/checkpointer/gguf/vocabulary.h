/* The keys of a GGUF file that concern text: the tokenizer, the chat template, the stop tokens and how to sample. */
#pragma once

#include "base/text.h"
#include "formats/gguf/container.h"
#include "generate/sampling.h"
#include "models/load.h"
#include "text/chat/chat.h"

typedef struct {
    tokenizer *words;
    chat_template *chat; /* NULL if the model has none of its own */
    sampling rules;      /* its stop ids are all of the model's, each once, the end of a text first */
    bool states_sampling;
    bool adds_begin;    /* llama.cpp puts the BOS before a prompt */
    bool strips_as_phi; /* spaces after special tokens are dropped, which llama.cpp does for a model named Phi-3 */
} gguf_text;

/* Puts the keys into `header`, for an embedding of `rows` rows, or refuses the tokenizer. Where llama.cpp's ids can
 * differ, a sentence is added to `notes`. Free `out` after a failure too. */
bool gguf_text_describe(gguf_text *out, const model_source *source, int64_t rows, gguf_header *header, text_list *notes,
                        error *err);
void gguf_text_free(gguf_text *self);

/* The prompt for a chat whose turns have these roles: s, u and a. Each says GGUF_SAID and its index, from 0 to 9.
 * NULL if the template refuses it. The caller frees it. */
#define GGUF_SAID "Quince"
char *gguf_text_trial_prompt(const gguf_text *self, const char *roles);
