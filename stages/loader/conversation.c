#include "conversation.h"

#include <strings.h>

#include "base/hash.h"

static const struct {
    const char *written, *role;
} roles[] = {
    {"system", "system"},       {"developer", "developer"},     {"user", "user"},         {"human", "user"},
    {"assistant", "assistant"}, {"gpt", "assistant"},           {"chatgpt", "assistant"}, {"bot", "assistant"},
    {"model", "assistant"},     {"function_call", "assistant"}, {"tool", "tool"},         {"observation", "tool"},
    {"function", "tool"},       {"function_response", "tool"},  {"ipython", "ipython"},
};

/* Tables, and many data sets, hold lists and objects as JSON text. A new reference to the decoded value, or to the
 * value itself if it is no such text. */
static json_t *decoded(json_t *value) {
    const char *text = json_string_value(value);
    json_t *inner = text ? json_loadb(text, json_string_length(value), JSON_ALLOW_NUL, NULL) : NULL;
    return inner ? inner : json_incref(value);
}

static bool is_empty(const json_t *value) {
    return !value || json_is_null(value) || (json_is_string(value) && !json_string_length(value)) ||
           (json_is_array(value) && !json_array_size(value));
}

/* Takes over the message. */
static void add_message(conversation *self, json_t *message, bool learned) {
    if (text_equal(json_get_text(message, "role"), "assistant"))
        PUSH(&self->learned, learned);
    json_array_append_new(self->messages, message);
}

static bool append_parts(buffer *text, field parts, error *err) {
    size_t index;
    json_t *part;
    json_array_foreach (parts.value, index, part) {
        json_t *piece = json_is_string(part) ? part : json_object_get(part, "text");
        if (!json_is_string(piece))
            return fail(err, ERR_INPUT, "`%s`[%zu] is not text", parts.name, index);
        buffer_append(text, json_string_value(piece), json_string_length(piece));
    }
    return true;
}

/* A number is text too: a spreadsheet or a data frame makes one of the answer 42. */
static bool append_text(buffer *text, field source, error *err) {
    buffer_append(text, "", 0);
    if (json_is_string(source.value))
        buffer_append(text, json_string_value(source.value), json_string_length(source.value));
    else if (json_is_number(source.value) || json_is_boolean(source.value))
        json_append(text, source.value, 0);
    else
        return fail(err, ERR_INPUT, "`%s` is %s", source.name,
                    !source.value                ? "null or missing"
                    : json_is_null(source.value) ? "null"
                                                 : "not a string");
    return true;
}

/* `more`, if there is any, follows after a blank line. */
static bool add_text_turn(conversation *self, const char *role, field source, field more, bool learned, error *err) {
    buffer text = {0};
    bool ok = append_text(&text, source, err);
    if (ok && !is_empty(more.value)) {
        buffer_print(&text, "%s", text.count ? "\n\n" : "");
        ok = append_text(&text, more, err);
    }
    if (ok)
        add_message(self, json_build("{ss ss%}", "role", role, "content", text.items, text.count), learned);
    free(text.items);
    return ok;
}

/* In transformers' form, where the arguments are an object; OpenAI's has them as JSON text. */
static bool add_call(json_t *calls, json_t *written, error *err) {
    json_t *call = json_object_get(written, "function")
                       ? json_deep_copy(written)
                       : json_build("{ss so}", "type", "function", "function", json_deep_copy(written));
    json_t *function = json_object_get(call, "function");
    json_array_append_new(calls, call);
    json_object_set_new(function, "arguments", decoded(json_object_get(function, "arguments")));
    return json_get_text(function, "name") || fail(err, ERR_INPUT, "a tool call must be a JSON object with a `name`");
}

static bool set_calls(json_t *message, json_t *written, error *err) {
    json_t *value = decoded(written), *calls = json_array(), *each;
    size_t index;
    bool ok = json_is_array(value) || add_call(calls, value, err);
    json_array_foreach (value, index, each)
        ok = ok && add_call(calls, each, err);
    json_object_set_new(message, "tool_calls", calls);
    json_decref(value);
    return ok;
}

static bool set_content(json_t *message, field content, bool may_lack, error *err) {
    buffer text = {0};
    buffer_append(&text, "", 0);
    bool ok = true;
    if (json_is_object(content.value) && text_equal(json_get_text(message, "role"), "tool"))
        json_append(&text, content.value, 0);
    else if (json_is_array(content.value))
        ok = append_parts(&text, content, err);
    else if (content.value || !may_lack)
        ok = append_text(&text, content.value ? content : (field){"content", NULL}, err);
    json_object_set_new(message, "content", json_stringn_nocheck(text.items, text.count));
    free(text.items);
    return ok;
}

static const char *role_of(const char *written) {
    for (size_t i = 0; i < COUNT(roles); i++)
        if (strcasecmp(written, roles[i].written) == 0)
            return roles[i].role;
    return NULL;
}

/* What else a turn has, such as its reasoning or a call's id, is the template's business. */
static json_t *message_like(json_t *turn, const char *role) {
    json_t *message = json_object(), *value;
    const char *key;
    json_object_foreach (turn, key, value)
        if (!json_is_null(value) && !text_equal(key, "tool_calls"))
            json_object_set(message, key, value);
    json_object_set_new(message, "role", json_string(role));
    return message;
}

static bool add_turn(conversation *self, json_t *turn, bool learned, bool renders_calls, error *err) {
    const char *written = json_string_value(field_find(turn, "role|from").value);
    if (!written)
        return fail(err, ERR_INPUT, "a turn must be an object with `role` and `content`, or `from` and `value`");
    if (!role_of(written))
        return fail(err, ERR_INPUT, "the role \"%.60s\" is not one of system, user, assistant and tool", written);
    field content = field_find(turn, "content|value");
    json_t *calls = field_find(turn, "tool_calls|function_call").value, *weight = field_find(turn, "weight").value;
    if (strcasecmp(written, "function_call") == 0 && renders_calls && content.value)
        calls = content.value, content = (field){0};
    json_t *message = message_like(turn, role_of(written));
    add_message(self, message, learned && !(json_is_number(weight) && json_number_value(weight) == 0));
    self->has_calls |= !is_empty(calls);
    return set_content(message, content, !is_empty(calls), err) && (is_empty(calls) || set_calls(message, calls, err));
}

static bool add_turns(conversation *self, field turns, bool learned, bool renders_calls, error *err) {
    json_t *list = decoded(turns.value), *turn;
    size_t index;
    bool ok = json_array_size(list) || fail(err, ERR_INPUT, "`%s` must be a list of at least one turn", turns.name);
    json_array_foreach (list, index, turn)
        ok = ok && (add_turn(self, turn, learned, renders_calls, err) || wrap(err, "%s[%zu]", turns.name, index));
    json_decref(list);
    return ok;
}

/* Alpaca's earlier rounds: a list of [prompt, response]. */
static bool add_history(conversation *self, field history, error *err) {
    json_t *rounds = decoded(history.value), *round;
    size_t index;
    bool ok = is_empty(rounds) || json_is_array(rounds);
    json_array_foreach (rounds, index, round)
        ok = ok && json_array_size(round) == 2 &&
             add_text_turn(self, "user", (field){history.name, json_array_get(round, 0)}, (field){0}, true, err) &&
             add_text_turn(self, "assistant", (field){history.name, json_array_get(round, 1)}, (field){0}, true, err);
    json_decref(rounds);
    return ok || fail(err, ERR_INPUT, "`%s` must be a list of [prompt, response]", history.name);
}

static bool add_pair(conversation *self, const json_t *record, const record_fields *fields, bool renders_calls,
                     error *err) {
    field prompt = fields->body, response = fields->response, more = {0};
    if (strcasecmp(prompt.name, "instruction") == 0) {
        more = field_find(record, "input|context");
        if (!add_history(self, field_find(record, "history"), err))
            return false;
    }
    if (more.name == response.name)
        more = (field){0};
    if (json_is_string(prompt.value) && is_empty(prompt.value) && is_empty(more.value)) /* as a missing cell reads */
        return fail(err, ERR_INPUT, "`%s` is empty%s", prompt.name,
                    strcasecmp(prompt.name, "input") == 0 ? ", and there is no `instruction`" : "");
    if (json_is_array(prompt.value) ? !add_turns(self, prompt, false, renders_calls, err)
                                    : !add_text_turn(self, "user", prompt, more, false, err))
        return false;
    return json_is_array(response.value) ? add_turns(self, response, true, renders_calls, err)
                                         : add_text_turn(self, "assistant", response, (field){0}, true, err);
}

static void add_system(conversation *self, const json_t *record, const record_fields *fields) {
    field system = field_find(record, "system|system_prompt");
    bool is_taken = system.name == fields->body.name || system.name == fields->response.name ||
                    text_equal(json_get_text(json_array_get(self->messages, 0), "role"), "system");
    if (json_string_length(system.value) && !is_taken)
        json_array_insert_new(self->messages, 0, json_build("{ss sO}", "role", "system", "content", system.value));
}

/* ShareGPT lists bare functions, where templates expect each inside a tool. */
static bool read_tools(conversation *self, field written, bool are_bare, error *err) {
    json_t *list = decoded(written.value), *tool;
    size_t index;
    bool ok = is_empty(list) || json_is_array(list);
    self->tools = json_array_size(list) ? json_array() : NULL;
    json_array_foreach (list, index, tool) {
        json_t *value = decoded(tool);
        ok &= json_is_object(value);
        bool wraps = are_bare && !json_object_get(value, "function");
        json_array_append_new(self->tools,
                              wraps ? json_build("{ss so}", "type", "function", "function", value) : value);
    }
    json_decref(list);
    return ok || fail(err, ERR_INPUT, "`%s` must be a list of JSON objects", written.name);
}

bool conversation_read(const json_t *record, const record_fields *fields, bool renders_calls, conversation *out,
                       error *err) {
    *out = (conversation){.messages = json_array()};
    if (fields->form == FORM_TURNS ? !add_turns(out, fields->body, true, renders_calls, err)
                                   : !add_pair(out, record, fields, renders_calls, err))
        return false;
    bool is_sharegpt = field_find(json_array_get(out->messages, 0), "from").value;
    field tools = field_find(record, "tools|functions");
    add_system(out, record, fields);
    return read_tools(out, tools, is_sharegpt || text_equal(tools.name, "functions"), err);
}

/* A hash of the ids of a chat that lists one tool and calls one; 0 if the template refuses it. */
static uint64_t try_names(const chat_template *template, token_encoder *encoder, const char *listed,
                          const char *called) {
    json_t *tools = json_build("[{ss s{ss ss s{ss s{}}}}]", "type", "function", "function", "name", listed,
                               "description", "", "parameters", "type", "object", "properties");
    json_t *messages = json_build("[{ss ss} {ss ss s[{ss ss s{ss s{}}}]}]", "role", "user", "content", "a", "role",
                                  "assistant", "content", "", "tool_calls", "id", "call00001", "type", "function",
                                  "function", "name", called, "arguments");
    token_list ids = {0};
    target_list targets = {0};
    error ignored;
    bool ok = chat_encode(template, encoder, messages, tools, &ids, &targets, &ignored);
    uint64_t hash = ok ? hash_bytes(0, ids.items, ids.count * sizeof *ids.items) : 0;
    json_decref(tools), json_decref(messages);
    free(ids.items), free(targets.items);
    return hash;
}

/* A template that refuses the trial drops nothing silently, and is left to judge each record. */
tool_support conversation_try_tools(const chat_template *template, const tokenizer *words) {
    token_encoder *encoder = token_encoder_new(words);
    uint64_t usual = try_names(template, encoder, "a", "a");
    tool_support found = {!usual || try_names(template, encoder, "b", "a") != usual,
                          !usual || try_names(template, encoder, "a", "b") != usual};
    token_encoder_free(encoder);
    return found;
}

void conversation_free(conversation *self) {
    json_decref(self->messages);
    json_decref(self->tools);
    free(self->learned.items);
}
