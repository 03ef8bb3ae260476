/* Finds out which parts of a chat a template writes, by rendering marker words and looking for them in the output. */
#include "base/text.h"
#include "text/chat/turns.h"

#define TOOL "count_plums"
#define CALLED "weigh_pears"
#define WORD "Quinces"

typedef enum { LEFT_OUT, WRITTEN, REFUSED } verdict;

/* Renders the chat with `answer`, which it takes over, as its last message. */
static verdict try_answer(const chat_format *self, const chat_input *chat, const json_t *tools, json_t *answer,
                          const char *word) {
    const size_t count = json_array_size(chat->messages);
    json_t *messages = chat_first_messages(chat->messages, count - 1);
    json_object_set_new(answer, "role", json_string("assistant"));
    json_array_append_new(messages, answer);
    jinja_output out = {0};
    bool ok = chat_render(self, &(chat_input){messages, tools, .unix_seconds = chat->unix_seconds}, count, false, &out,
                          &(error){0});
    verdict found = !ok ? REFUSED : out.text.count && strstr(out.text.items, word) ? WRITTEN : LEFT_OUT;
    jinja_output_free(&out);
    json_decref(messages);
    return found;
}

json_t *chat_calling_answer(bool arguments_as_text, bool null_content, const char *argument) {
    json_t *arguments =
        arguments_as_text ? json_sprintf("{\"kind\": \"%s\"}", argument) : json_build("{ss}", "kind", argument);
    return json_build("{ss? s[{ss ss s{ss so}}]}", "content", null_content ? NULL : "", "tool_calls", "id",
                      CHAT_TRIAL_CALL_ID, "type", "function", "function", "name", CALLED, "arguments", arguments);
}

/* A template that refuses every trial chat drops nothing silently, so it is left to accept or refuse each real chat. */
static void learn_tools(chat_format *self, const chat_input *chat) {
    chat_places *places = &self->places;
    json_t *tools = json_build("[{ss s{ss ss s{ss s{} s[]}}}]", "type", "function", "function", "name", TOOL,
                               "description", "Counts", "parameters", "type", "object", "properties", "required");
    places->tools = try_answer(self, chat, tools, json_build("{ss}", "content", "Yes"), TOOL) != LEFT_OUT;
    places->calls = true;
    for (int form = 0; form < 4; form++) {
        const verdict found = try_answer(self, chat, tools, chat_calling_answer(form & 1, form & 2, WORD), CALLED);
        places->calls = found == WRITTEN || (found == REFUSED && places->calls);
        if (found == WRITTEN) {
            places->arguments_as_text = form & 1;
            places->null_content = form & 2;
            break;
        }
    }
    json_decref(tools);
}

static void learn_reasoning(chat_format *self, const chat_input *chat) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    for (size_t i = 0; !self->places.reasoning && i < COUNT(names); i++)
        if (try_answer(self, chat, chat->tools, json_build("{ss ss}", "content", "Yes", names[i], WORD), WORD) ==
            WRITTEN)
            self->places.reasoning = names[i];
    for (size_t i = 0; !self->places.reasoning && !self->places.call_reasoning && i < COUNT(names); i++) {
        json_t *call = chat_calling_answer(self->places.arguments_as_text, self->places.null_content, "Plums");
        json_object_set_new(call, names[i], json_string(WORD));
        if (try_answer(self, chat, chat->tools, call, WORD) == WRITTEN)
            self->places.call_reasoning = names[i];
    }
    json_t *thinking = json_build("{ss}", "content", "<think>\n" WORD "\n</think>\n\nYes");
    self->places.strips_reasoning = try_answer(self, chat, chat->tools, thinking, WORD) == LEFT_OUT;
}

static void learn_prompt(chat_format *self, const chat_input *chat) {
    const size_t count = json_array_size(chat->messages) - 1;
    const char *question = json_get_text(json_array_get(chat->messages, count - 1), "content");
    const char *begin = json_get_text(self->special_tokens, "bos_token");
    jinja_output out = {0};
    if (chat_render(self, chat, count, true, &out, &(error){0}) && out.text.count) {
        const char *found = strstr(out.text.items, question);
        buffer_print(&self->prompt_ending, "%s", found ? found + strlen(question) : "");
        self->writes_begin = begin && *begin && text_starts(out.text.items, begin);
    }
    jinja_output_free(&out);
}

void chat_learn_places(chat_format *self, const chat_input *chat) {
    learn_tools(self, chat);
    learn_reasoning(self, chat);
    learn_prompt(self, chat);
}
