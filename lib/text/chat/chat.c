#include "text/chat/chat.h"

#include <ctype.h>

#include "base/hash.h"
#include "text/chat/turns.h"

/* Part of the fingerprint. Raise it with any change to how chats are rendered or their targets found. */
enum { CHAT_RULES_VERSION = 2 };

struct chat_template {
    const tokenizer *tokens;
    chat_source source;
    chat_format plain, with_tools;
    /* The error of opening with_tools, reported only for a chat with tools; its text is empty if none. */
    error tools_failure;
    bool inserts_end; /* no text leads to the default template's end-of-text token, as with `bytes` */
};

static bool open_formats(chat_template *self, error *err) {
    const chat_source *source = &self->source;
    if (!chat_format_open(&self->plain, self->tokens, &source->plain, source->special_tokens, err))
        return false;
    error failure = {0};
    if (source->with_tools.name &&
        !chat_format_open(&self->with_tools, self->tokens, &source->with_tools, source->special_tokens, &failure))
        self->tools_failure = failure;
    self->inserts_end = source->has_default_text && self->plain.closing_id != tokenizer_end_id(self->tokens);
    return true;
}

bool chat_open(const tokenizer *tokens, chat_template **out, error *err) {
    chat_template *self = NEW(chat_template);
    self->tokens = tokens;
    bool ok = chat_source_read(&self->source, tokens, err) && open_formats(self, err);
    if (!ok)
        chat_free(self);
    *out = ok ? self : NULL;
    return ok;
}

void chat_free(chat_template *self) {
    if (!self)
        return;
    chat_format_free(&self->plain);
    chat_format_free(&self->with_tools);
    chat_source_free(&self->source);
    free(self);
}

bool chat_is_default(const chat_template *self) {
    return self->source.is_default;
}

const char *chat_text(const chat_template *self) {
    return self->source.plain.text.items;
}

static bool is_of_a_name(char letter) {
    return isalnum((unsigned char)letter) || letter == '_';
}

static bool has_word(const char *text, const char *word) {
    for (const char *at = text; *word && (at = strstr(at, word)); at++)
        if ((at == text || !is_of_a_name(at[-1])) && !is_of_a_name(at[strlen(word)]))
            return true;
    return false;
}

bool chat_mentions(const chat_template *self, const char *name) {
    const template_source *other = &self->source.with_tools;
    return has_word(chat_text(self), name) || (other->name && has_word(other->text.items, name));
}

int32_t chat_end_id(const chat_template *self) {
    return self->inserts_end ? tokenizer_end_id(self->tokens) : self->plain.closing_id;
}

const char *chat_plain_end(const chat_template *self) {
    return chat_end_id(self) < 0 && self->plain.closing.count ? self->plain.closing.items : "";
}

void chat_add_stop_ids(const chat_template *self, token_list *ids) {
    if (chat_end_id(self) >= 0)
        PUSH(ids, chat_end_id(self));
    EACH (id, &self->plain.other_stop_ids)
        PUSH(ids, *id);
    EACH (id, &self->with_tools.other_stop_ids)
        PUSH(ids, *id);
}

const chat_format *chat_plain_format(const chat_template *self) {
    return &self->plain;
}

const tokenizer *chat_tokenizer(const chat_template *self) {
    return self->tokens;
}

chat_places chat_places_of(const chat_template *self, bool has_tools) {
    return has_tools && self->source.with_tools.name ? self->with_tools.places : self->plain.places;
}

/* Few templates have these, and the others keep their fingerprints. */
static uint64_t hash_rare_rules(uint64_t hash, const chat_format *format) {
    const int rules = !!format->earlier_closing.count + 2 * !!format->result_opening.count +
                      4 * !!format->places.call_reasoning + 8 * chat_keeps_end_of_text(format);
    return rules ? hash_number(hash, (uint64_t)rules) : hash;
}

uint64_t chat_fingerprint(const chat_template *self) {
    const chat_source *source = &self->source;
    uint64_t hash = hash_number(tokenizer_fingerprint(self->tokens), CHAT_RULES_VERSION);
    hash = hash_bytes(hash, source->plain.text.items, source->plain.text.count);
    if (source->with_tools.name)
        hash = hash_bytes(hash, source->with_tools.text.items, source->with_tools.text.count);
    hash = hash_rare_rules(hash_rare_rules(hash, &self->plain), &self->with_tools);
    return json_hash(hash_number(hash, CHAT_TRAINING_UNIX_SECONDS), source->special_tokens);
}

static bool check_chat(const json_t *messages, const json_t *tools, error *err) {
    if (!json_array_size(messages))
        return fail(err, ERR_INPUT, "messages must be a list that is not empty");
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!json_get_text(json_array_get(messages, i), "role"))
            return fail(err, ERR_INPUT, "message %zu must be an object with a role", i + 1);
    if (tools && !json_is_array(tools))
        return fail(err, ERR_INPUT, "tools must be a list");
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (!json_is_object(json_array_get(tools, i)))
            return fail(err, ERR_INPUT, "tool %zu must be an object", i + 1);
    return true;
}

static bool check_variables(const json_t *variables, error *err) {
    /* To transformers' apply_chat_template, these are no variables. */
    static const char *const taken[] = {"messages", "tools", "add_generation_prompt", "continue_final_message",
                                        "chat_template"};
    if (variables && !json_is_object(variables))
        return fail(err, ERR_INPUT, "the template's variables must be a JSON object");
    for (size_t i = 0; i < COUNT(taken); i++)
        if (json_object_get(variables, taken[i]))
            return fail(err, ERR_INPUT, "`%s` cannot be among the template's variables", taken[i]);
    return true;
}

const chat_format *chat_choose_format(const chat_template *self, const chat_input *chat, error *err) {
    if (!check_chat(chat->messages, chat->tools, err) || !check_variables(chat->variables, err))
        return NULL;
    if (chat->tools && self->tools_failure.text[0]) {
        error_set(err, ERR_INPUT, "%s", self->tools_failure.text);
        return NULL;
    }
    return chat->tools && self->source.with_tools.name ? &self->with_tools : &self->plain;
}

static bool is_wanted(const chat_target *target, const bool *wanted) {
    return !wanted || target->message < 0 || wanted[target->message];
}

/* The default template ends each turn with the closing text, which is replaced here by the end-of-text id. */
static bool encode_inserting_ends(const chat_template *self, token_encoder *encoder, const chat_rendering *rendering,
                                  const bool *wanted, token_list *ids, target_list *targets) {
    const text_slice text = slice_of(&rendering->whole.text);
    size_t done = 0;
    EACH (turn, &rendering->targets) {
        size_t end = MAX(turn->bytes.end - self->plain.closing.count, turn->bytes.start);
        byte_range answer = {turn->bytes.start - done, end - done};
        if (!coverage_encode(self->tokens, encoder, slice_cut(text, done, end), done > 0, &answer,
                             is_wanted(turn, wanted), ids, targets))
            return false;
        PUSH(ids, tokenizer_end_id(self->tokens));
        PUSH(targets, is_wanted(turn, wanted));
        done = turn->bytes.end;
    }
    return coverage_encode(self->tokens, encoder, slice_cut(text, done, text.size), done > 0, NULL, 0, ids, targets);
}

bool chat_encode_rendering(const chat_template *self, token_encoder *encoder, const chat_rendering *rendering,
                           const bool *wanted, token_list *ids, target_list *targets, error *err) {
    const size_t id_count = ids->count, target_count = targets->count;
    range_list ranges = {0};
    EACH (target, &rendering->targets)
        if (is_wanted(target, wanted))
            PUSH(&ranges, target->bytes);
    bool ok = self->inserts_end ? encode_inserting_ends(self, encoder, rendering, wanted, ids, targets)
                                : coverage_encode(self->tokens, encoder, slice_of(&rendering->whole.text), false,
                                                  ranges.items, ranges.count, ids, targets);
    free(ranges.items);
    if (ok)
        return true;
    ids->count = id_count;
    targets->count = target_count;
    return token_encoder_refuse(encoder, err);
}

static bool encode(const chat_template *self, token_encoder *encoder, chat_input chat, bool prompts, token_list *ids,
                   target_list *targets, error *err) {
    chat.tools = json_is_null(chat.tools) ? NULL : chat.tools;
    const chat_format *format = chat_choose_format(self, &chat, err);
    chat_rendering rendering = {0};
    bool ok = format && chat_render(format, &chat, json_array_size(chat.messages), prompts, &rendering.whole, err) &&
              ((prompts && !self->inserts_end) || chat_find_targets(format, &chat, &rendering, err)) &&
              chat_encode_rendering(self, encoder, &rendering, NULL, ids, targets, err);
    chat_rendering_free(&rendering);
    return ok;
}

bool chat_encode(const chat_template *self, token_encoder *encoder, chat_input chat, token_list *ids,
                 target_list *targets, error *err) {
    return encode(self, encoder, chat, false, ids, targets, err);
}

bool chat_encode_prompt(const chat_template *self, token_encoder *encoder, chat_input chat, token_list *ids,
                        error *err) {
    target_list unused = {0};
    bool ok = encode(self, encoder, chat, true, ids, &unused, err);
    free(unused.items);
    return ok;
}
