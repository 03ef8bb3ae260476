/* Choosing the next token, as transformers' generate does under the same generation_config.json. */
#pragma once

#include "text/tokenizer/tokenizer.h"

typedef struct {
    double temperature; /* 0 takes the likeliest */
    int64_t top_k;      /* 0 for all */
    double top_p, min_p, repetition_penalty;
    int64_t no_repeat_ngram_size;
    int64_t min_new_tokens, min_length, max_new_tokens,
        max_length;            /* 0 where unstated; a length has the prompt in it */
    double stated_temperature; /* which holds if a flag turns sampling on */
    token_list stop_ids, suppressed, suppressed_first;
    json_t *bad_words; /* lists of ids; or NULL */
} sampling;

/* From a generation_config.json, or a config.json that stands in for it. A key that would change the text and is not
 * built is refused by name. With `stops_only`, all but the stop ids are left unread. */
bool sampling_read(const char *path, bool stops_only, sampling *out, error *err);

bool sampling_stops_at(const sampling *self, int32_t id);

/* The id to follow `ids`, of which the first `prompt_count` were given. `logits` has `count` values. */
int32_t sampling_draw(const sampling *self, const float *logits, int32_t count, const token_list *ids,
                      size_t prompt_count, uint64_t key);
