/* Where a classifier's text ends. transformers reads it at the last token that is not the config's pad_token_id, so
 * rows lose that padding here, and an export pads with a token that leaves the place as it was in training. */
#include "loader.h"

static int32_t last_closing_id(const tokenizer *words) {
    const token_list *closing = tokenizer_closing_ids(words);
    return closing->count ? closing->items[closing->count - 1] : -1;
}

/* The token that closes every text is the last choice, since texts would lose it. */
static int32_t choose_padding(const tokenizer *words, int64_t vocabulary) {
    static const char *const keys[] = {"pad_token", "eos_token", "unk_token", "bos_token"};
    int32_t chosen = -1;
    for (size_t i = 0; i < COUNT(keys) && (chosen < 0 || chosen == last_closing_id(words)); i++) {
        const int32_t id = tokenizer_named_id(words, keys[i]);
        if (id >= 0 && id < vocabulary && tokenizer_can_pad_with(words, id))
            chosen = id;
    }
    return chosen;
}

void loader_settle_padding(loader *self) {
    const json_t *model = stage_fact(self->stage, "model");
    const tokenizer *words = self->tokenizer;
    classified_ending *ending = &self->ending;
    *ending = (classified_ending){.pad_id = -1};
    if (self->settings.objective != OBJECTIVE_CLASSIFY)
        return;
    const int64_t stated = json_get_integer(json_object_get(model, "config"), "pad_token_id", -1);
    ending->cut = token_cut_of(words);
    if (stated >= 0 && stated < self->vocabulary) {
        ending->pad_id = (int32_t)stated;
        ending->loses_padding = true;
    } else if (words && !stage_command_is(self->stage, "eval")) {
        /* An adapter cannot add an id to its base's config, so it must read alike with one and without. */
        const bool saves_config = !json_is_false(json_object_get(model, "trains_vocabulary"));
        ending->pad_id = choose_padding(words, self->vocabulary);
        self->drops_closing =
            !saves_config && ending->cut.closing_count == 1 && ending->pad_id == last_closing_id(words);
        ending->loses_padding = saves_config || self->drops_closing;
    }
    /* An encoder reads its first position. Behind a learned prompt, peft reads the last, whatever it holds. */
    if (self->reserved_positions || json_get_flag(model, "encoder"))
        ending->loses_padding = self->drops_closing = false;
    if (self->drops_closing)
        ending->cut.closing_count = 0;
}

static int64_t type_count(const loader *self, int64_t rows) {
    return self->token_types > 1 ? rows * self->shape.longest_row : 0;
}

static int64_t value_count(const loader *self, int64_t rows) {
    return head_problem_has_values(self->settings.problem) ? rows * (int64_t)self->classes.names.count : 0;
}

int64_t loader_batch_bytes(const loader *self, int64_t rows) {
    return batch_builder_bytes(rows, self->shape) + type_count(self, rows) * (int64_t)sizeof(int32_t) +
           value_count(self, rows) * (int64_t)sizeof(float);
}

batch_builder loader_batch_builder(const loader *self, void *memory, int64_t rows) {
    batch_builder batch = batch_builder_in(memory, rows, self->shape);
    int32_t *rest = (int32_t *)((char *)memory + batch_builder_bytes(rows, self->shape));
    batch.ending = self->ending;
    batch.token_types = type_count(self, rows) ? rest : NULL;
    batch.label_values = value_count(self, rows) ? (float *)(rest + type_count(self, rows)) : NULL;
    batch.class_count = (int64_t)self->classes.names.count;
    return batch;
}
