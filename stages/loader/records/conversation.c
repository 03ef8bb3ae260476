#include "conversation.h"

#include <strings.h>

#include "stages/loader/readers/json_records.h"
#include "turn.h"

/* A shorter input may stand in the prompt by chance. */
enum { REPEATED_INPUT_BYTES = 20 };

typedef struct {
    const json_t *record;
    const record_fields *fields;
    field_account *account;
    turn_reader turns;
    conversation *chat;
} reading;

/* Takes over the message. */
static void add_message(conversation *chat, json_t *message, bool learned) {
    PUSH(&chat->learned, learned);
    json_array_append_new(chat->messages, message);
}

static void add_text(conversation *chat, const char *role, const buffer *text) {
    add_message(chat, json_build("{ss ss%}", "role", role, "content", text->items, text->count),
                text_equal(role, "assistant"));
}

static bool add_group(conversation *chat, const char *role, const field_group *group, error *err) {
    buffer text = {0};
    bool ok = fields_join(&text, group, err);
    if (ok)
        add_text(chat, role, &text);
    free(text.items);
    return ok;
}

static bool add_turn(reading *self, json_t *turn, bool learned, error *err) {
    json_t *message;
    bool ok = turn_read(&self->turns, turn, &message, &learned, err);
    if (message)
        add_message(self->chat, message, learned);
    return ok;
}

static bool add_turns(reading *self, field turns, bool learned, error *err) {
    json_t *list = field_decoded(turns.value), *turn;
    const char *text = json_string_value(list);
    size_t index;
    self->turns.path = turns.name;
    bool ok = json_array_size(list);
    if (json_is_object(list) && fields_hold_turns(list))
        ok = add_turn(self, list, learned, err) || wrap(err, "%s", turns.name);
    else if (text && json_is_python_literal(text, strlen(text)))
        error_set(err, ERR_INPUT, "the list in `%s` " PYTHON_LITERAL_ADVICE, turns.name);
    else if (!ok)
        error_set(err, ERR_INPUT, "`%s` must be a list of at least one turn", turns.name);
    json_array_foreach (list, index, turn)
        ok = ok && (add_turn(self, turn, learned, err) || wrap(err, "%s[%zu]", turns.name, index));
    json_decref(list);
    return ok;
}

/* A field of one of these names that nothing has used yet, and that is not empty. */
static field take_field(reading *self, const char *names) {
    const field found = field_find(self->record, names);
    if (field_is_empty(found.value) || account_has_used(self->account, found))
        return (field){0};
    account_use(self->account, found);
    return found;
}

/* Alpaca's earlier rounds: a list of [prompt, response]. */
static bool add_history(reading *self, error *err) {
    const field history = take_field(self, "history");
    json_t *rounds = field_decoded(history.value), *round;
    size_t index;
    bool ok = field_is_empty(rounds) || json_is_array(rounds);
    json_array_foreach (rounds, index, round)
        ok = ok && json_array_size(round) == 2 &&
             add_group(self->chat, "user", &(field_group){{{history.name, json_array_get(round, 0)}}, .count = 1},
                       err) &&
             add_group(self->chat, "assistant", &(field_group){{{history.name, json_array_get(round, 1)}}, .count = 1},
                       err);
    json_decref(rounds);
    return ok || fail(err, ERR_INPUT, "`%s` must be a list of [prompt, response]", history.name);
}

/* A list of passages is joined too. */
static bool append_input(buffer *prompt, field input, bool may_repeat, error *err) {
    const size_t size = json_string_length(input.value);
    if (!input.value || (may_repeat && size >= REPEATED_INPUT_BYTES &&
                         memmem(prompt->items, prompt->count, json_string_value(input.value), size)))
        return true;
    return fields_append_texts(prompt, input, err);
}

static bool add_prompt(reading *self, error *err) {
    const field_group *body = &self->fields->body;
    const field first = body->items[0];
    if (body->count == 1 && fields_hold_turns(first.value))
        return add_turns(self, first, false, err);
    const bool is_alpaca = strcasecmp(first.name, "instruction") == 0;
    const field input = take_field(self, "input"), context = take_field(self, "context");
    buffer text = {0};
    bool ok = fields_join(&text, body, err) && append_input(&text, input, !is_alpaca, err) &&
              append_input(&text, context, !is_alpaca || input.value, err) &&
              (text.count || fail(err, ERR_INPUT, "`%s` is empty%s", first.name, /* as a missing cell reads */
                                  strcasecmp(first.name, "input") == 0 ? ", and there is no `instruction`" : ""));
    if (ok)
        add_text(self->chat, "user", &text);
    free(text.items);
    return ok;
}

static bool says_the_same(const json_t *a, const json_t *b) {
    return json_equal(json_object_get(a, "role"), json_object_get(b, "role")) &&
           json_equal(json_object_get(a, "content"), json_object_get(b, "content"));
}

/* A response that is a whole chat starts with the prompt again. */
static void drop_repeated_prompt(conversation *chat, size_t prompt_turns) {
    for (size_t i = 0; i < prompt_turns; i++)
        if (!says_the_same(json_array_get(chat->messages, i), json_array_get(chat->messages, prompt_turns + i)))
            return;
    for (size_t i = 0; i < prompt_turns; i++)
        json_array_remove(chat->messages, prompt_turns);
    chat->learned.count -= prompt_turns;
    memmove(chat->learned.items + prompt_turns, chat->learned.items + 2 * prompt_turns,
            chat->learned.count - prompt_turns);
}

static bool add_pair(reading *self, error *err) {
    const field_group *response = &self->fields->response;
    if (!add_history(self, err) || !add_prompt(self, err))
        return false;
    const size_t prompt_turns = self->chat->learned.count;
    if (!response->count)
        return true;
    if (response->count > 1 || !fields_hold_turns(response->items[0].value))
        return add_group(self->chat, "assistant", response, err);
    if (!add_turns(self, response->items[0], true, err))
        return false;
    drop_repeated_prompt(self->chat, prompt_turns);
    return true;
}

/* The record's own reasoning belongs to its last answer. */
static bool add_reasoning(reading *self, const field_group *named, error *err) {
    conversation *chat = self->chat;
    size_t end = chat->learned.count;
    while (end && !chat->learned.items[end - 1])
        end--;
    buffer text = {0};
    json_t *message = end ? json_array_get(chat->messages, end - 1) : NULL;
    const char *place = chat_reasoning_field(&self->turns.places, message);
    const char *own = place ? json_get_text(message, place) : NULL;
    bool ok = true;
    for (size_t i = 0; i < named->count; i++)
        ok = ok && (field_is_empty(named->items[i].value) || fields_append_texts(&text, named->items[i], err));
    if (text.count && own && !text_equal(own, text.items))
        buffer_print(&text, "\n\n%s", own);
    if (ok && message)
        turn_set_reasoning(message, &self->turns.places, &text);
    free(text.items);
    return ok;
}

/* If the chat has a system turn of its own, the record's `system` stays unused, and is judged as any such field is. */
static void add_system(reading *self) {
    conversation *chat = self->chat;
    if (text_equal(json_get_text(json_array_get(chat->messages, 0), "role"), "system"))
        return;
    field system = field_find(self->record, "system");
    system = field_is_empty(system.value) ? field_find(self->record, "system_prompt") : system;
    if (!json_string_length(system.value) || account_has_used(self->account, system))
        return;
    account_use(self->account, system);
    json_array_insert_new(chat->messages, 0, json_build("{ss sO}", "role", "system", "content", system.value));
    PUSH(&chat->learned, false);
    memmove(chat->learned.items + 1, chat->learned.items, chat->learned.count - 1);
    chat->learned.items[0] = false;
}

/* ShareGPT lists bare functions, where templates expect each inside a tool. */
static bool read_tools(conversation *chat, field written, bool are_bare, error *err) {
    json_t *list = field_decoded(written.value), *tool;
    size_t index;
    bool ok = field_is_empty(list) || json_is_array(list);
    chat->tools = json_array_size(list) ? json_array() : NULL;
    json_array_foreach (list, index, tool) {
        json_t *value = field_decoded(tool);
        ok &= json_is_object(value);
        bool wraps = are_bare && !json_object_get(value, "function");
        json_array_append_new(chat->tools,
                              wraps ? json_build("{ss so}", "type", "function", "function", value) : value);
    }
    json_decref(list);
    return ok || fail(err, ERR_INPUT, "`%s` must be a list of JSON objects", written.name);
}

/* TRL's field. What the template never reads is left to the account, as any unused field is. */
static bool read_variables(reading *self, const chat_template *template, error *err) {
    const field given = take_field(self, "chat_template_kwargs");
    if (!given.value)
        return true;
    json_t *variables = self->chat->variables = field_decoded(given.value), *value;
    const char *name;
    json_object_foreach (variables, name, value)
        if (!chat_mentions(template, name) && !account_drops(self->account, given.name, name))
            account_add_turn_field(self->account, given.name, (field){name, value});
    return json_is_object(variables) || fail(err, ERR_INPUT, "`%s` must be a JSON object", given.name);
}

bool conversation_read(const json_t *record, const record_fields *fields, const chat_template *template,
                       field_account *account, conversation *out, error *err) {
    *out = (conversation){.messages = json_array()};
    reading self = {record, fields, account, .chat = out};
    const field_group reasoning = fields_listed(record, &account->rules->reasoning);
    field_group own_reasoning = {0};
    for (size_t i = 0; i < reasoning.count; i++) /* a path such as messages.note is read turn by turn */
        if (!json_is_null(reasoning.items[i].value))
            own_reasoning.items[own_reasoning.count++] = reasoning.items[i];
    account_use_group(account, &own_reasoning);
    const field tools = take_field(&self, "tools|functions");
    self.turns = (turn_reader){chat_places_of(template, tools.value), .account = account};
    if (!(fields->form == FORM_TURNS ? add_turns(&self, fields->body.items[0], true, err) : add_pair(&self, err)) ||
        !add_reasoning(&self, &own_reasoning, err) || !read_variables(&self, template, err))
        return false;
    out->has_named_reasoning = own_reasoning.count || self.turns.has_named_reasoning;
    const bool is_sharegpt = field_find(json_array_get(out->messages, 0), "from").value;
    add_system(&self);
    if (tools.value && field_is_listed(&account->rules->ignored, "tools")) { /* under either name */
        account_ignore(account, tools.name);
        return true;
    }
    if (!read_tools(out, tools, is_sharegpt || text_equal(tools.name, "functions"), err))
        return false;
    /* DeepSeek's template writes calls and never lists tools: its model meets them so, in transformers too. */
    if (out->tools && self.turns.has_calls && self.turns.places.calls && !self.turns.places.tools) {
        account_ignore(account, tools.name);
        json_decref(out->tools);
        out->tools = NULL;
    }
    return true;
}

chat_input conversation_input(const conversation *self) {
    return (chat_input){self->messages, self->tools, CHAT_TRAINING_UNIX_SECONDS, self->variables};
}

bool conversation_has_target(const conversation *self) {
    EACH (learned, &self->learned)
        if (*learned)
            return true;
    return false;
}

void conversation_free(conversation *self) {
    json_decref(self->messages);
    json_decref(self->tools);
    json_decref(self->variables);
    free(self->learned.items);
}
