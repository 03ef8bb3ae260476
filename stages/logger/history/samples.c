#include "samples.h"

#include "stages/logger/console/sample_text.h"

enum { PASSAGE_LINES = 60, PASSAGE_BYTES = 4000 };

static passage passage_of(const json_t *text) {
    passage self;
    self.lines = sample_lines(text, PASSAGE_LINES, PASSAGE_BYTES, &self.is_cut);
    return self;
}

static sampled_prompt *find_prompt(sample_book *self, const json_t *prompt) {
    const uint64_t hash = json_hash(0, prompt ? prompt : json_null());
    EACH (each, &self->prompts)
        if (each->hash == hash)
            return each;
    if (self->prompts.count == SAMPLE_PROMPTS)
        return NULL;
    PUSH(&self->prompts, (sampled_prompt){hash, passage_of(prompt), .stride = 1});
    return &self->prompts.items[self->prompts.count - 1];
}

static void keep_every_stride(sampled_prompt *self) {
    size_t kept = 0;
    EACH (each, &self->answers) {
        if (each->number % self->stride == 0)
            self->answers.items[kept++] = *each;
        else
            text_list_free(&each->text.lines);
    }
    self->answers.count = kept;
}

void sample_book_add(sample_book *self, const json_t *record, int64_t step) {
    sampled_prompt *own = find_prompt(self, json_object_get(record, "prompt"));
    self->has_more_prompts |= !own;
    if (!own)
        return;
    for (keep_every_stride(own); own->answers.count >= SAMPLE_ANSWERS; keep_every_stride(own))
        own->stride *= 2;
    PUSH(&own->answers, (sample_answer){step, own->count++, passage_of(json_object_get(record, "answer"))});
}

void sample_book_free(sample_book *self) {
    EACH (each, &self->prompts) {
        text_list_free(&each->prompt.lines);
        EACH (answer, &each->answers)
            text_list_free(&answer->text.lines);
        free(each->answers.items);
    }
    free(self->prompts.items);
}
