/* A run's `sample` records by prompt, in bounded memory. */
#pragma once

#include "base/json.h"
#include "base/text.h"

enum { SAMPLE_PROMPTS = 16, SAMPLE_ANSWERS = 12 };

/* As console/sample_text.h gives it. */
typedef struct {
    text_list lines;
    bool is_cut;
} passage;

typedef struct {
    int64_t step, number; /* the second counts the prompt's answers from 0 */
    passage text;
} sample_answer;

typedef struct {
    uint64_t hash;
    passage prompt;
    VECTOR(sample_answer) answers; /* the first, the newest, and some evenly between; oldest first */
    int64_t count, stride;
} sampled_prompt;

/* Ready when zeroed. */
typedef struct {
    VECTOR(sampled_prompt) prompts;
    bool has_more_prompts;
} sample_book;

void sample_book_add(sample_book *self, const json_t *record, int64_t step);
void sample_book_free(sample_book *self);
