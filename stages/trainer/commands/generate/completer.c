#include "completer.h"

#include "base/hash.h"
#include "base/random.h"

bool completer_count_tokens(const completer *self, completer_prompt prompt, int64_t *out, error *err) {
    const sampling *rules = &self->rules;
    const int64_t count = (int64_t)prompt.ids->count, context = inference_context(&self->session->model);
    if (!count)
        return fail(err, ERR_INPUT, "the prompt has no tokens");
    if (count > context)
        return fail(err, ERR_INPUT, "the prompt has %" PRId64 " tokens, and the model reads at most %" PRId64, count,
                    context);
    *out = self->most_tokens != OPTION_UNSET ? self->most_tokens
           : rules->max_new_tokens           ? rules->max_new_tokens
           : rules->max_length               ? rules->max_length - count
           : prompt.is_chat                  ? self->usual_chat_tokens
                                             : USUAL_TEXT_TOKENS;
    return session_check_ids(self->session, prompt.ids, err) &&
           (*out > 0 || fail(err, ERR_INPUT,
                             "the prompt fills the max_length of the model's generation settings, %" PRId64
                             " tokens; give --tokens",
                             rules->max_length));
}

static bool hand_out(completer *self, error *err) {
    bool ok = true;
    while (ok && self->open.count && (self->open.items->stopped || self->open.items->fault)) {
        completion oldest = *self->open.items;
        memmove(self->open.items, self->open.items + 1, --self->open.count * sizeof oldest);
        self->first_tag++;
        ok = self->take(&oldest, self->context, err);
        json_decref(oldest.note);
        free(oldest.ids.items);
        free(oldest.fault);
    }
    return ok;
}

bool completer_step(completer *self, error *err) {
    const generated_tokens *made = generator_step(self->engine);
    bool ok = true;
    EACH (token, made) {
        completion *grown = &self->open.items[token->tag - self->first_tag];
        grown->stopped = token->stopped;
        if (token->stopped != STOP_TOKEN)
            PUSH(&grown->ids, token->id);
        if (self->on_token && grown == self->open.items)
            ok = ok && self->on_token(grown, self->context, err);
    }
    return ok && hand_out(self, err);
}

bool completer_finish(completer *self, error *err) {
    while (completer_is_busy(self))
        if (!completer_step(self, err))
            return false;
    return true;
}

bool completer_interrupt(completer *self, error *err) {
    generator_cancel(self->engine, self->first_tag);
    self->open.items->stopped = STOP_LENGTH;
    return hand_out(self, err);
}

bool completer_make_room(completer *self, int64_t ids, error *err) {
    inference *running = &self->session->model;
    const int64_t context = MIN(inference_context(running), MAX(ids, self->least_context));
    if (self->engine && context <= running->most_ids)
        return true;
    if (!completer_finish(self, err))
        return false;
    completer_release(self);
    if (!(running->model ? inference_make_room(running, context, err)
                         : session_load(self->session, self->settings, context, err)))
        return false;
    self->engine =
        generator_new(&(generator_settings){running->model, running->most_ids, tokenizer_size(self->session->tokenizer),
                                            .most_sequences = self->is_single});
    return true;
}

/* A sample follows from the seed and its own prompt, and not from where that stands among others. */
static uint64_t key_of(completer *self, const token_list *ids) {
    const uint64_t key = hash_bytes(random_key(self->seed, "generate"), ids->items, ids->count * sizeof *ids->items);
    if (self->repeats || self->rules.temperature == 0)
        return random_bits(key, 0);
    self->occurrences = self->occurrences ? self->occurrences : json_object();
    const int64_t earlier = json_get_integer(self->occurrences, hash_hex(key).text, 0);
    json_object_set_new(self->occurrences, hash_hex(key).text, json_integer(earlier + 1));
    return random_bits(key, (uint64_t)earlier);
}

static const sampling *rules_for(completer *self, bool is_chat) {
    if (!is_chat || !session_chat(self->session, &(error){0}))
        return &self->rules;
    if (!self->chat_rules.stop_ids.items) {
        self->chat_rules = self->rules;
        self->chat_rules.stop_ids = (token_list){0};
        EACH (id, &self->rules.stop_ids)
            PUSH(&self->chat_rules.stop_ids, *id);
        chat_add_stop_ids(self->session->chat, &self->chat_rules.stop_ids);
    }
    return &self->chat_rules;
}

static bool add_fault(completer *self, json_t *note, const char *cause, error *err) {
    PUSH(&self->open, (completion){json_incref(note), .fault = text_copy(cause)});
    return hand_out(self, err);
}

bool completer_add(completer *self, completer_prompt prompt, error *err) {
    const int64_t count = (int64_t)prompt.ids->count;
    int64_t most;
    error fault;
    if (!completer_count_tokens(self, prompt, &most, &fault))
        return add_fault(self, prompt.note, fault.text, err);
    if (!completer_make_room(self, count + most, err))
        return false;
    while (generator_unfinished(self->engine) && !generator_has_room(self->engine))
        if (!completer_step(self, err))
            return false;
    const generation_request request = {.tag = self->first_tag + (int64_t)self->open.count,
                                        .ids = prompt.ids->items,
                                        .count = count,
                                        .most_tokens = most,
                                        .rules = rules_for(self, prompt.is_chat),
                                        .key = key_of(self, prompt.ids),
                                        .slides = self->slides};
    if (!generator_submit(self->engine, &request, &fault))
        return add_fault(self, prompt.note, fault.text, err);
    PUSH(&self->open, (completion){.note = json_incref(prompt.note)});
    return true;
}

token_list completer_ids_of(const json_t *line) {
    token_list ids = {0};
    size_t index;
    const json_t *id;
    json_array_foreach (json_object_get(line, "ids"), index, id)
        PUSH(&ids, (int32_t)MAX(MIN(json_integer_value(id), INT32_MAX), -1));
    return ids;
}

bool completer_add_line(completer *self, json_t *line, error *err) {
    if (json_get_text(line, "error"))
        return add_fault(self, line, json_get_text(line, "error"), err);
    token_list ids = completer_ids_of(line);
    const bool ok = completer_add(self, (completer_prompt){&ids, json_get_flag(line, "is_chat"), line}, err);
    free(ids.items);
    return ok;
}

void completer_release(completer *self) {
    if (self->engine)
        generator_free(self->engine);
    self->engine = NULL;
}
