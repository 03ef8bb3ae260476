/* Renders a chat through one template, and finds the bytes that the assistant wrote.
 *
 * The rendered text is never searched for the marks of turns, which a message may quote. A turn is what the template
 * wrote while its loop was at that message; the generation prompt is taken off its front, and whatever follows the
 * end-of-turn token off its back. */
#pragma once

#include "text/chat/chat.h"
#include "text/chat/coverage.h"
#include "text/chat/source.h"
#include "text/jinja/jinja.h"

typedef struct {
    jinja_template *template;
    const char *name;
    const json_t *special_tokens;
    /* Learnt from a trial chat. */
    buffer header;        /* what opens an assistant's turn, for a chat that cannot show its own */
    bool header_is_fixed; /* the template has no generation prompt, so every chat uses `header` */
    buffer closing;       /* what ends the turn; may be empty */
    int32_t closing_id;   /* its token, or -1 */
    bool closes_late;     /* the closing is the mark of the next turn, so a last turn has none */
    bool writes_begin;    /* a chat starts with the BOS */
    buffer prompt_ending; /* what follows the user's text in a prompt */
    chat_places places;
    token_list other_stop_ids; /* that end a tool call or an earlier answer, in place of the closing */
    /* What ends an earlier answer, if the model cannot stop there since it also stands within a turn; or empty. */
    buffer earlier_closing;
    /* Around a tool's result that is written within the calling turn, if the call ends with the first; or empty. */
    buffer result_opening, result_closing;
} chat_format;

/* The same chat with other messages. Here and below, `tools` is an array or NULL. */
static inline chat_input chat_with_messages(const chat_input *chat, const json_t *messages) {
    chat_input changed = *chat;
    changed.messages = messages;
    return changed;
}

/* `self` starts zeroed, borrows from both sources, and is to be freed after a failure too. */
bool chat_format_open(chat_format *self, const tokenizer *tokens, const template_source *source,
                      const json_t *special_tokens, error *err);
void chat_format_free(chat_format *self);

/* Renders the first `count` messages. */
bool chat_render(const chat_format *self, const chat_input *chat, size_t count, bool prompts, jinja_output *out,
                 error *err);

typedef struct {
    byte_range bytes;
    int64_t message; /* -1 for a generation block that cannot be traced to one */
} chat_target;

/* Ready when zeroed. */
typedef struct {
    jinja_output whole;
    byte_range *turns;           /* by message, an assistant's without its header; empty where it is not known */
    VECTOR(chat_target) targets; /* in order and apart */
    bool has_blocks;
} chat_rendering;

/* Fills in the rest from `whole`, which is the rendering of all the messages. */
bool chat_find_targets(const chat_format *self, const chat_input *chat, chat_rendering *rendering, error *err);
void chat_rendering_free(chat_rendering *rendering);

/* From rows.c. Where plain text ends a turn, an end-of-text in the message is all that can stop the model. */
bool chat_keeps_end_of_text(const chat_format *format);

bool chat_is_assistant(const chat_input *chat, size_t index);
/* A new array. */
json_t *chat_first_messages(const json_t *messages, size_t count);

/* For rows.c, from chat.c. The format that renders this chat; NULL if the chat is malformed. */
const chat_format *chat_choose_format(const chat_template *self, const chat_input *chat, error *err);
/* Appends the text's ids. Of its targets, only those of the messages that are `wanted` count; all do if that is NULL.
 */
bool chat_encode_rendering(const chat_template *self, token_encoder *encoder, const chat_rendering *rendering,
                           const bool *wanted, token_list *ids, target_list *targets, error *err);
const chat_format *chat_plain_format(const chat_template *self);
const tokenizer *chat_tokenizer(const chat_template *self);

/* For trial.c: the whole turn of one message, which is empty if the template leaves the message out, and the
 * generation prompt that would come before it. */
bool chat_find_turn(const chat_format *self, const chat_input *chat, const jinja_output *whole, size_t index,
                    byte_range *turn, error *err);
bool chat_find_header(const chat_format *self, const chat_input *chat, const jinja_output *whole, size_t index,
                      byte_range turn, buffer *header);

/* For trial.c, from places.c. `chat` is one that the template accepts, and ends with an assistant's turn. */
void chat_learn_places(chat_format *self, const chat_input *chat);
/* The same from endings.c, once the closing and the places are known. */
void chat_learn_endings(chat_format *self, const tokenizer *tokens, const chat_input *chat);

/* From places.c: a new message, without its role, that makes one call. */
#define CHAT_TRIAL_CALL_ID "call00001"
json_t *chat_calling_answer(bool arguments_as_text, bool null_content, const char *argument);
