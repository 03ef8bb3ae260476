#include "turn.h"

#include <strings.h>

#include "stages/loader/readers/json_records.h"

#define REASONING_NAMES "reasoning_content|thinking|reasoning"
/* With false or 0, each of these makes a turn context. torchtune's `masked` does so with true. */
#define LEARNED_NAMES "weight|train|training|trainable|learn|loss|has_loss|loss_mask|label"

static const struct {
    const char *written, *role;
} roles[] = {
    {"system", "system"},       {"developer", "developer"},     {"user", "user"},         {"human", "user"},
    {"assistant", "assistant"}, {"gpt", "assistant"},           {"chatgpt", "assistant"}, {"bot", "assistant"},
    {"model", "assistant"},     {"function_call", "assistant"}, {"tool", "tool"},         {"observation", "tool"},
    {"function", "tool"},       {"function_response", "tool"},  {"ipython", "ipython"},
};

static const char *role_of(const char *written) {
    for (size_t i = 0; i < COUNT(roles); i++)
        if (strcasecmp(written, roles[i].written) == 0)
            return roles[i].role;
    return NULL;
}

static bool has_role(const json_t *message, const char *role) {
    return text_equal(json_get_text(message, "role"), role);
}

void turn_set_reasoning(json_t *message, const chat_places *places, const buffer *reasoning) {
    const json_t *content = json_object_get(message, "content");
    const char *said = json_is_string(content) ? json_string_value(content) : "";
    if (!reasoning->count)
        return;
    const char *place = chat_reasoning_field(places, message);
    if (place) {
        json_object_set_new(message, place, json_stringn_nocheck(reasoning->items, reasoning->count));
        return;
    }
    const char *end = strstr(said, "</think>");
    if (end && memmem(said, (size_t)(end - said), reasoning->items, reasoning->count))
        return;
    const bool has_tags = strstr(reasoning->items, "</think>");
    buffer text = {0};
    buffer_print(&text, "%s", has_tags ? "" : "<think>\n");
    buffer_append(&text, reasoning->items, reasoning->count);
    buffer_print(&text, "%s\n\n", has_tags ? "" : "\n</think>");
    buffer_append(&text, said, json_string_length(content));
    json_object_set_new(message, "content", json_stringn_nocheck(text.items, text.count));
    free(text.items);
}

/* The account gets the fields of a part or a call other than those that were read. */
static void leave_rest(turn_reader *reader, const char *within, json_t *object, const char *read_names) {
    char *path = text_format("%s.%s", reader->path, within);
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value)
        if (!field_is_among(key, read_names) && !account_drops(reader->account, path, key))
            account_add_turn_field(reader->account, path, (field){key, value});
    free(path);
}

static bool append_parts(turn_reader *reader, field parts, buffer *text, buffer *reasoning, error *err) {
    size_t index;
    json_t *part;
    json_array_foreach (parts.value, index, part) {
        const char *type = json_get_text(part, "type");
        const bool thinks = reasoning && type && field_is_among(type, "thinking|reasoning|reasoning_text");
        const field piece =
            json_is_string(part) ? (field){"", part} : field_find(part, thinks ? "thinking|reasoning|text" : "text");
        if (!json_is_string(piece.value) || (type && !thinks && !text_ends(type, "text")))
            return fail(err, ERR_INPUT, "`%s`[%zu] is not text", parts.name, index);
        buffer_append(thinks ? reasoning : text, json_string_value(piece.value), json_string_length(piece.value));
        char *read_names = text_format("type|%s", piece.name);
        leave_rest(reader, parts.name, part, read_names);
        free(read_names);
    }
    return true;
}

static bool set_content(turn_reader *reader, json_t *message, field content, bool may_lack, buffer *reasoning,
                        error *err) {
    buffer text = {0};
    buffer_append(&text, "", 0);
    bool ok = true;
    if (json_is_object(content.value) && has_role(message, "tool"))
        json_append(&text, content.value, 0);
    else if (json_is_array(content.value))
        ok = append_parts(reader, content, &text, has_role(message, "assistant") ? reasoning : NULL, err);
    else if (json_is_object(content.value))
        ok = fail(err, ERR_INPUT, "`%s` is not a string", content.name);
    else if (content.value || !may_lack)
        ok = fields_append_text(&text, content.value ? content : (field){"content", NULL}, err);
    const bool is_null = may_lack && !text.count && reader->places.null_content;
    json_object_set_new(message, "content", is_null ? json_null() : json_stringn_nocheck(text.items, text.count));
    free(text.items);
    return ok;
}

/* Most templates take the arguments as an object, and some as the JSON text that OpenAI's form has. */
static json_t *arguments_for(const chat_places *places, json_t *written) {
    if (!places->arguments_as_text)
        return field_decoded(written);
    if (!written || json_is_string(written))
        return json_incref(written);
    buffer text = {0};
    json_append(&text, written, 0);
    json_t *as_text = json_stringn_nocheck(text.items, text.count);
    free(text.items);
    return as_text;
}

static bool add_call(turn_reader *reader, json_t *calls, json_t *written, error *err) {
    json_t *call = json_object_get(written, "function")
                       ? json_deep_copy(written)
                       : json_build("{ss so}", "type", "function", "function", json_deep_copy(written));
    json_t *function = json_object_get(call, "function");
    json_array_append_new(calls, call);
    if (!json_object_get(function, "arguments") && json_object_get(function, "parameters")) { /* Llama's word */
        json_object_set(function, "arguments", json_object_get(function, "parameters"));
        json_object_del(function, "parameters");
    }
    if (!reader->places.arguments_as_text && json_has_huge_number(json_object_get(function, "arguments")))
        return fail(err, ERR_INPUT, HUGE_ARGUMENT_CAUSE);
    json_object_set_new(function, "arguments", arguments_for(&reader->places, json_object_get(function, "arguments")));
    leave_rest(reader, "tool_calls", call, "function|type|id");
    leave_rest(reader, "tool_calls.function", function, "name|arguments");
    return json_get_text(function, "name") || fail(err, ERR_INPUT, "a tool call must be a JSON object with a `name`");
}

static bool set_calls(turn_reader *reader, json_t *message, json_t *written, error *err) {
    json_t *value = field_decoded(written), *calls = json_array(), *each;
    size_t index;
    bool ok = has_role(message, "assistant") || fail(err, ERR_INPUT, "only the assistant's turns can have tool calls");
    ok = ok && (json_is_array(value) || add_call(reader, calls, value, err));
    json_array_foreach (value, index, each)
        ok = ok && add_call(reader, calls, each, err);
    json_object_set_new(message, "tool_calls", calls);
    json_decref(value);
    reader->has_calls = true;
    return ok;
}

/* 1 or 0 for a flag, however it is written; -1 for anything else. */
static int flag_value(const json_t *value) {
    const char *text = json_string_value(value);
    if (text)
        return field_is_among(text, "true|yes|1|1.0") ? 1 : field_is_among(text, "false|no|0|0.0") ? 0 : -1;
    if (json_is_number(value))
        return json_number_value(value) == 1 ? 1 : json_number_value(value) == 0 ? 0 : -1;
    return json_is_boolean(value) ? json_is_true(value) : -1;
}

static bool names_reasoning(const turn_reader *reader, const char *key) {
    const text_list *named = &reader->account->rules->reasoning;
    if (!named->count)
        return false;
    char *path = text_format("%s.%s", reader->path, key);
    const bool names = field_is_listed(named, key) || field_is_listed(named, path);
    free(path);
    return names;
}

/* A field other than the role, the content and the calls. What it does not use is the template's business, such as a
 * name or a call's id, and the account's. */
static bool read_field(turn_reader *reader, field item, json_t *message, bool *learned, buffer *reasoning, error *err) {
    const bool is_answer = has_role(message, "assistant"), is_named = is_answer && names_reasoning(reader, item.name);
    const int flag = is_answer ? flag_value(item.value) : -1;
    if (is_named || (is_answer && field_is_among(item.name, REASONING_NAMES) && json_is_string(item.value))) {
        reader->has_named_reasoning |= is_named;
        const bool is_repeat = reasoning->count && text_equal(reasoning->items, json_string_value(item.value));
        return field_is_empty(item.value) || is_repeat || fields_append_text(reasoning, item, err);
    }
    json_object_set(message, item.name, item.value);
    if (flag >= 0 && field_is_among(item.name, LEARNED_NAMES "|masked"))
        *learned &= flag != field_is_among(item.name, "masked");
    else if (is_answer && field_is_among(item.name, "weight|loss_mask|train"))
        return fail(err, ERR_INPUT,
                    "`%s` is neither 0 nor 1, and a turn is learned fully or not at all; loader.ignore_fields=%s.%s "
                    "learns every turn",
                    item.name, reader->path, item.name);
    else
        account_add_turn_field(reader->account, reader->path, item);
    return true;
}

bool turn_read(turn_reader *reader, json_t *turn, json_t **message, bool *learned, error *err) {
    const field role = field_find(turn, "role|from"), content = field_find(turn, "content|value");
    const char *written = json_string_value(role.value), *key;
    *message = NULL;
    if (!written)
        return fail(err, ERR_INPUT, "a turn must be an object with `role` and `content`, or `from` and `value`");
    if (!role_of(written))
        return fail(err, ERR_INPUT, "the role \"%.60s\" is not one of system, user, assistant and tool", written);
    *message = json_build("{ss}", "role", role_of(written));
    *learned &= has_role(*message, "assistant");
    /* Without a place for calls, ShareGPT's stay the assistant's text. */
    const bool content_calls = strcasecmp(written, "function_call") == 0 && reader->places.calls && content.value;
    json_t *calls = content_calls ? content.value : NULL, *value;
    buffer reasoning = {0};
    bool ok = true;
    json_object_foreach (turn, key, value) {
        if (key == role.name || key == content.name) {
            if (!text_equal(key, "role")) /* some templates read ShareGPT's own names */
                json_object_set(*message, key, value);
        } else if (json_is_null(value) || text_equal(key, "role") ||
                   account_drops(reader->account, reader->path, key)) {
            continue;
        } else if (field_is_among(key, "tool_calls|function_call") && field_is_empty(calls)) {
            calls = value;
        } else {
            ok = ok && read_field(reader, (field){key, value}, *message, learned, &reasoning, err);
        }
    }
    json_object_del(*message, "tool_calls");
    ok = ok &&
         set_content(reader, *message, content_calls ? (field){0} : content, !field_is_empty(calls), &reasoning, err) &&
         (field_is_empty(calls) || set_calls(reader, *message, calls, err));
    turn_set_reasoning(*message, &reader->places, &reasoning);
    free(reasoning.items);
    return ok;
}
