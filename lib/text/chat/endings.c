/* Learns the ways in which a turn may end beside the closing of a last answer, by rendering small chats. */
#include "text/chat/turns.h"
#include "text/slices.h"
#include "text/tokenizer/pipeline.h"

#define WORD "Quinces"

/* The text of the turn that stands in place of the chat's last answer; `messages` begin with it, and are taken over.
 * It has a closing that comes just after the turn, as the targets do. It is empty if the template refuses them. */
static buffer render_turn(const chat_format *self, const chat_input *chat, json_t *messages) {
    const size_t index = json_array_size(chat->messages) - 1;
    json_t *all = chat_first_messages(chat->messages, index);
    json_array_extend(all, messages);
    const chat_input longer = chat_with_messages(chat, all);
    jinja_output whole = {0};
    byte_range turn = {0};
    buffer text = {0};
    buffer_append(&text, "", 0);
    if (chat_render(self, &longer, json_array_size(all), false, &whole, &(error){0}) &&
        chat_find_turn(self, &longer, &whole, index, &turn, &(error){0}) && turn.end) {
        const text_slice all_text = slice_of(&whole.text);
        const size_t next = slice_skip_spaces(all_text, turn.end);
        if (slice_has_at(all_text, next, slice_of(&self->closing)))
            turn.end = next + self->closing.count;
        const text_slice written = slice_cut(all_text, turn.start, turn.end);
        buffer_append(&text, written.text, slice_trimmed_size(written));
    }
    jinja_output_free(&whole);
    json_decref(messages);
    json_decref(all);
    return text;
}

static bool holds(const buffer *text, text_slice part) {
    return memmem(text->items, text->count, part.text, part.size);
}

/* The added token with which a turn ends, if the turn lacks the usual closing; else -1. It frees the turn. */
static int32_t other_end(const chat_format *self, const tokenizer *tokens, buffer turn) {
    text_slice longest = SLICE("");
    EACH (token, &tokens->added.tokens) {
        const text_slice content = added_content(&tokens->added, token->id);
        if (content.size > longest.size && slice_ends_with(slice_of(&turn), content))
            longest = content;
    }
    const bool is_other = longest.size && !holds(&turn, slice_of(&self->closing));
    free(turn.items);
    return is_other ? added_id(&tokens->added, longest) : -1;
}

static json_t *said(const char *role) {
    return json_build("{ss ss}", "role", role, "content", "Yes");
}

static void learn_earlier_end(chat_format *self, const tokenizer *tokens, const chat_input *chat) {
    const int32_t id =
        other_end(self, tokens, render_turn(self, chat, json_build("[oo]", said("assistant"), said("user"))));
    if (id < 0)
        return;
    const text_slice end = added_content(&tokens->added, id);
    json_t *reasoned = said("assistant");
    if (self->places.reasoning)
        json_object_set_new(reasoned, self->places.reasoning, json_string(WORD));
    buffer turn = render_turn(self, chat, json_build("[o]", reasoned));
    if (holds(&turn, end))
        buffer_append(&self->earlier_closing, end.text, end.size);
    else
        PUSH(&self->other_stop_ids, id);
    free(turn.items);
}

static json_t *calling(const chat_format *self) {
    json_t *message = chat_calling_answer(self->places.arguments_as_text, self->places.null_content, "Plums");
    json_object_set_new(message, "role", json_string("assistant"));
    return message;
}

static void learn_call_end(chat_format *self, const tokenizer *tokens, const chat_input *chat) {
    const int32_t id = other_end(self, tokens, render_turn(self, chat, json_build("[o]", calling(self))));
    if (id < 0)
        return;
    PUSH(&self->other_stop_ids, id);
    json_t *result = json_build("{ss ss ss}", "role", "tool", "content", WORD, "tool_call_id", CHAT_TRIAL_CALL_ID);
    buffer turn = render_turn(self, chat, json_build("[oo]", calling(self), result));
    const text_slice end = added_content(&tokens->added, id);
    const char *word = strstr(turn.items, WORD);
    if (word && memmem(turn.items, (size_t)(word - turn.items), end.text, end.size)) {
        text_slice rest = slice_from(word + strlen(WORD));
        rest.size -= slice_ends_with(rest, slice_of(&self->closing)) ? self->closing.count : 0;
        buffer_append(&self->result_opening, end.text, end.size);
        buffer_append(&self->result_closing, rest.text, rest.size);
    }
    free(turn.items);
}

void chat_learn_endings(chat_format *self, const tokenizer *tokens, const chat_input *chat) {
    if (self->closing_id < 0)
        return;
    learn_earlier_end(self, tokens, chat);
    if (self->places.calls)
        learn_call_end(self, tokens, chat);
}
