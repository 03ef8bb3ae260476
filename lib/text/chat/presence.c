#include "text/chat/presence.h"

#include "base/text.h"
#include "text/slices.h"

#define STAND_IN "Quince7Medlar3Sloe"

/* A shorter text may stand in another turn by chance. */
enum { TELLING_BYTES = 32 };

static text_slice slice_of_text(const json_t *text) {
    return json_is_string(text) ? (text_slice){json_string_value(text), json_string_length(text)} : SLICE("");
}

static size_t seek_bytes(text_slice within, size_t from, text_slice wanted) {
    if (!wanted.size)
        return from;
    const char *found =
        from < within.size ? memmem(within.text + from, within.size - from, wanted.text, wanted.size) : NULL;
    return found ? (size_t)(found - within.text) + wanted.size : CHAT_ABSENT;
}

static bool is_in_word(text_slice text, size_t at) {
    return unicode_classes[unicode_at(text.text, at)] & (UNICODE_LETTER | UNICODE_NUMBER);
}

/* Where the text ends, if it is found from `from` on. A word after < or / is a mark, such as </think> or /no_think. */
static size_t seek_text(text_slice within, size_t from, text_slice text) {
    text.size = slice_trimmed_size(text);
    text = slice_cut(text, slice_skip_spaces(text, 0), text.size);
    const size_t verbatim_end = seek_bytes(within, from, text);
    if (verbatim_end != CHAT_ABSENT)
        return verbatim_end;
    for (size_t at = 0; at < text.size && from != CHAT_ABSENT;) {
        const size_t start = at;
        while (at < text.size && (is_in_word(text, at) || text.text[at] == '_'))
            unicode_next(text.text, &at);
        if (at == start)
            unicode_next(text.text, &at);
        else if (!start || (text.text[start - 1] != '<' && text.text[start - 1] != '/'))
            from = seek_bytes(within, from, slice_cut(text, start, at));
    }
    return from;
}

/* The greatest end of the texts within a value, or with `only`, of those in fields of that name. */
static size_t seek_texts(text_slice within, const json_t *value, const char *only) {
    size_t end = only ? 0 : seek_text(within, 0, slice_of_text(value)), index;
    const char *key;
    json_t *item;
    json_array_foreach (value, index, item) {
        const size_t found = seek_texts(within, item, only);
        end = MAX(end, found);
    }
    json_object_foreach ((json_t *)value, key, item) {
        /* Transformers takes a tool's `return` from its docstring, and few templates write it. */
        if (only && text_equal(key, "return"))
            continue;
        const size_t found = seek_texts(within, item, text_equal(key, only) && json_is_string(item) ? NULL : only);
        end = MAX(end, found);
    }
    return end;
}

static bool has_calls(text_slice turn, const json_t *calls) {
    size_t from = 0, index;
    const json_t *call;
    json_array_foreach (calls, index, call) {
        const json_t *function = json_object_get(call, "function");
        from = seek_text(turn, from, slice_of_text(json_object_get(function, "name")));
        if (from == CHAT_ABSENT || seek_texts(turn, json_object_get(function, "arguments"), NULL) == CHAT_ABSENT)
            return false;
    }
    return true;
}

static size_t answer_start(text_slice content) {
    size_t start = 0;
    for (size_t end; (end = seek_bytes(content, start, SLICE("</think>"))) != CHAT_ABSENT;)
        start = end;
    return start;
}

/* Where a turn's place is unknown, as when generation blocks lie outside any loop, the whole text is searched. */
static text_slice turn_text(const chat_rendering *rendering, size_t index) {
    const text_slice whole = slice_of(&rendering->whole.text);
    const byte_range turn = rendering->turns[index];
    return !turn.end && rendering->has_blocks ? whole : slice_cut(whole, turn.start, turn.end);
}

const char *chat_turn_lack(const chat_format *format, const chat_input *chat, const chat_rendering *rendering,
                           size_t index, bool with_reasoning) {
    const json_t *message = json_array_get(chat->messages, index);
    const text_slice turn = turn_text(rendering, index), content = slice_of_text(json_object_get(message, "content"));
    const text_slice answer = slice_cut(content, answer_start(content), content.size);
    if (!has_calls(turn, json_object_get(message, "tool_calls")))
        return "a tool call";
    if (seek_text(turn, 0, answer) == CHAT_ABSENT)
        return "the text";
    if (!with_reasoning)
        return NULL;
    const char *field = chat_reasoning_field(&format->places, message);
    const json_t *reasoning = field ? json_object_get(message, field) : NULL;
    const size_t from = seek_text(turn, 0, slice_of_text(reasoning));
    return from == CHAT_ABSENT || seek_text(turn, from, content) == CHAT_ABSENT ? "the reasoning" : NULL;
}

/* Whether the template writes this message at all, tested by putting other words in its place. A template that refuses
 * those words has read them, which counts too. */
static bool writes_stand_in(const chat_format *format, const chat_input *chat, size_t index, bool prompts) {
    const size_t count = json_array_size(chat->messages);
    json_t *messages = chat_first_messages(chat->messages, count),
           *message = json_copy(json_array_get(messages, index));
    json_object_set_new(message, "content", json_string(STAND_IN));
    json_array_set_new(messages, index, message);
    jinja_output out = {0};
    const chat_input changed = chat_with_messages(chat, messages);
    bool writes = !chat_render(format, &changed, count, prompts, &out, &(error){0}) ||
                  seek_bytes(slice_of(&out.text), 0, SLICE(STAND_IN)) != CHAT_ABSENT;
    jinja_output_free(&out);
    json_decref(messages);
    return writes;
}

size_t chat_message_end(const chat_format *format, const chat_input *chat, const chat_rendering *rendering,
                        size_t index, bool prompts) {
    const text_slice whole = slice_of(&rendering->whole.text);
    const text_slice content = slice_of_text(json_object_get(json_array_get(chat->messages, index), "content"));
    const byte_range own = rendering->turns[index];
    if (!slice_trimmed_size(content))
        return 0;
    size_t end = own.end ? seek_text(slice_cut(whole, 0, own.end), own.start, content) : CHAT_ABSENT;
    if (end != CHAT_ABSENT)
        return end;
    end = content.size >= TELLING_BYTES ? seek_bytes(whole, 0, content) : CHAT_ABSENT;
    if (end != CHAT_ABSENT)
        return end;
    return writes_stand_in(format, chat, index, prompts) ? seek_text(whole, 0, content) : CHAT_ABSENT;
}

size_t chat_tools_end(const chat_format *format, const chat_input *chat, const chat_rendering *rendering) {
    if (!json_array_size(chat->tools))
        return 0;
    if (!format->places.tools)
        return CHAT_ABSENT;
    const text_slice whole = slice_of(&rendering->whole.text);
    const size_t names_end = seek_texts(whole, chat->tools, "name");
    const size_t descriptions_end = seek_texts(whole, chat->tools, "description");
    return MAX(names_end, descriptions_end);
}
