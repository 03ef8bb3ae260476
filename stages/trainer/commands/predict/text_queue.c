#include "text_queue.h"

#include "text/tokenizer/token_marks.h"
#include "text/tokenizer/unknown_tokens.h"

enum { USUAL_TEXT_TOKENS = 2048, MOST_WAITING = 1 << 16 };

/* One emoji is a large share of a short text, so a few tokens are refused only if most of them are unknown. */
bool text_queue_check(text_queue *self, error *err) {
    const int64_t few_tokens = 256;
    const double share = (double)self->unknown_tokens / (double)MAX(self->tokens, 1);
    if (share <= self->max_unknown || (self->tokens < few_tokens && 2 * self->unknown_tokens <= self->text_tokens))
        return true;
    self->has_failed = true;
    return fail(err, ERR_INPUT,
                "%.0f%% of the tokens are unknown to the model's tokenizer, so its answers would say nothing of the "
                "text. Use a model that knows the language, or pass --max-unknown 1",
                100 * share);
}

static void count_tokens(text_queue *self) {
    const tokenizer *words = self->session->tokenizer;
    const int32_t unknown_id = tokenizer_unknown_id(words);
    const token_cut around = token_cut_of(words);
    const int64_t count = (int64_t)self->row.ids.count;
    EACH (id, &self->row.ids)
        self->unknown_tokens += *id == unknown_id;
    self->tokens += count;
    self->text_tokens += MAX(count - around.closing_count - (around.begin_id >= 0), 0);
}

void text_queue_flush(text_queue *self) {
    inference *asked = &self->session->model;
    const int64_t texts = (int64_t)self->starts.count;
    const float *logits = NULL;
    if (texts) {
        PUSH(&self->starts, (int32_t)self->ids.count);
        data_batch batch = {(int64_t)self->ids.count, texts, texts, .records = self->starts.items};
        batch_set(&batch, &input_ids_array, self->ids.items);
        if (asked->architecture.token_types > 1)
            batch_set(&batch, &token_types_array, self->types.items);
        logits = inference_batch_logits(asked, &batch);
    }
    int64_t text = 0;
    EACH (is_blank, &self->is_blank)
        self->take(*is_blank ? NULL : logits + text++ * model_outputs(asked->model), self->context);
    self->ids.count = self->types.count = self->starts.count = self->is_blank.count = 0;
}

void text_queue_add_blank(text_queue *self) {
    PUSH(&self->is_blank, true);
    if (self->is_blank.count >= MOST_WAITING)
        text_queue_flush(self);
}

/* transformers does not read a decoder's padding. Behind a learned prompt, peft reads the last position whatever it
 * holds. */
static void drop_padding(const inference *asked, token_list *ids) {
    const int64_t pad_id = adapter_prompt_rows(&asked->tuning.adapter) || asked->architecture.is_encoder
                               ? -1
                               : json_get_integer(asked->architecture.json, "pad_token_id", -1);
    while (ids->count > 1 && ids->items[ids->count - 1] == pad_id)
        ids->count--;
}

bool text_queue_load(text_queue *self, error *err) {
    return session_load(self->session, self->settings, MIN(self->most_tokens, USUAL_TEXT_TOKENS), err);
}

static bool make_room(text_queue *self, int64_t count, error *err) {
    inference *asked = &self->session->model;
    if (!asked->model && !text_queue_load(self, err))
        return false;
    if (count > asked->most_ids ||
        !inference_pass_fits(asked, (int64_t)self->starts.count + 1, (int64_t)self->ids.count + count)) {
        if (!text_queue_check(self, err))
            return false;
        text_queue_flush(self);
    }
    return inference_make_room(asked, count, err);
}

static bool check_types(const text_queue *self, error *err) {
    const int64_t types = self->session->model.architecture.token_types;
    EACH (type, &self->row.types)
        if (types > 1 && *type >= types)
            return fail(err, ERR_INPUT, "the text has the token type %d, and the model has %" PRId64, *type, types);
    return true;
}

static bool add_row(text_queue *self, error *err) {
    token_row *row = &self->row;
    if (!row->ids.count)
        return fail(err, ERR_INPUT, "the text is empty");
    drop_padding(&self->session->model, &row->ids);
    if (!session_check_ids(self->session, &row->ids, err))
        return false;
    if ((self->has_failed = !make_room(self, (int64_t)row->ids.count, err)))
        return false;
    count_tokens(self);
    self->cut += row->dropped > 0;
    PUSH(&self->starts, (int32_t)self->ids.count);
    PUSH(&self->is_blank, false);
    for (size_t i = 0; i < row->ids.count; i++) {
        PUSH(&self->ids, row->ids.items[i]);
        PUSH(&self->types, row->types.items[i]);
    }
    return true;
}

bool text_queue_add(text_queue *self, text_slice first, text_slice second, error *err) {
    if (text_valid_utf8(first.text, first.size) < first.size ||
        (second.text && text_valid_utf8(second.text, second.size) < second.size))
        return fail(err, ERR_INPUT, "the text is not valid UTF-8");
    if (!first.size && !second.size)
        return fail(err, ERR_INPUT, "the text is empty");
    const token_limit limit = {(size_t)self->most_tokens,
                               .keeps_end = token_cut_of(self->session->tokenizer).keeps_end};
    return token_encode_row(self->session->encoder, first, second, limit, &self->row, err) && check_types(self, err) &&
           add_row(self, err);
}

static bool is_id(const json_t *value) {
    const double id = json_number_value(value);
    return json_is_number(value) && id >= 0 && id <= INT32_MAX && id == (int32_t)id;
}

/* As in training, where a model without token types sees no pair in ids. The types become marks for the while. */
static void cut_ids(text_queue *self) {
    const tokenizer *words = self->session->tokenizer;
    const bool has_types = self->session->model.architecture.token_types > 1;
    token_row *row = &self->row;
    int32_t *ids = row->ids.items, *marks = row->types.items;
    for (size_t i = 0; i < row->ids.count; i++)
        marks[i] = token_marked(ids[i], has_types ? marks[i] : 0, TOKEN_SPECIAL);
    token_marks_find_pair(words, ids, marks, row->ids.count);
    token_marks_cut(ids, marks, (int64_t)row->ids.count, self->most_tokens, token_cut_of(words));
    row->dropped = row->ids.count - (size_t)self->most_tokens;
    row->ids.count = row->types.count = (size_t)self->most_tokens;
    for (size_t i = 0; i < row->ids.count; i++)
        marks[i] = token_marked_type(ids[i], marks[i]);
}

bool text_queue_add_ids(text_queue *self, const json_t *ids, const json_t *types, error *err) {
    token_row *row = &self->row;
    row->ids.count = row->types.count = row->dropped = 0;
    for (size_t i = 0; i < json_array_size(ids); i++) {
        if (!is_id(json_array_get(ids, i)) || (types && !is_id(json_array_get(types, i))))
            return fail(err, ERR_INPUT, "token %zu has an id or a type that is no whole number from 0", i);
        PUSH(&row->ids, (int32_t)json_number_value(json_array_get(ids, i)));
        PUSH(&row->types, (int32_t)json_number_value(json_array_get(types, i)));
    }
    if (!check_types(self, err))
        return false;
    if ((int64_t)row->ids.count > self->most_tokens)
        cut_ids(self);
    return add_row(self, err);
}

void text_queue_free(text_queue *self) {
    token_row_free(&self->row);
    free(self->ids.items);
    free(self->types.items);
    free(self->starts.items);
    free(self->is_blank.items);
}
