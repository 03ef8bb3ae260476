/* Renders a chat through one template, and finds the bytes that the assistant wrote.
 *
 * The rendered text is never searched for the marks of turns, which a message may quote. A turn is what the template
 * wrote while its loop was at that message; the generation prompt is taken off its front, and whatever follows the
 * end-of-turn token off its back. */
#pragma once

#include "text/chat_source.h"
#include "text/coverage.h"
#include "text/jinja.h"

typedef struct {
    jinja_template *template;
    const char *name;
    const json_t *special_tokens;
    /* Learnt from a trial chat. */
    buffer header;        /* what opens an assistant's turn, for a chat that cannot show its own */
    bool header_is_fixed; /* the template has no generation prompt, so no chat can */
    buffer closing;       /* what ends the turn; may be empty */
    int32_t closing_id;   /* its token, or -1 */
} chat_format;

typedef struct {
    const json_t *messages, *tools; /* `tools` is an array or NULL */
    int64_t unix_seconds;
} chat_input;

/* `self` starts zeroed, borrows from both sources, and is to be freed after a failure too. */
bool chat_format_open(chat_format *self, const tokenizer *tokens, const template_source *source,
                      const json_t *special_tokens, error *err);
void chat_format_free(chat_format *self);

/* Renders the first `count` messages. */
bool chat_render(const chat_format *self, const chat_input *chat, size_t count, bool prompts, jinja_output *out,
                 error *err);

/* `whole` is the rendering of all the messages. `out` starts empty, and gets ranges that are in order and apart. */
bool chat_find_targets(const chat_format *self, const chat_input *chat, const jinja_output *whole, range_list *out,
                       error *err);

/* For chat_trial.c: the whole turn of one message, which is empty if the template leaves the message out, and the
 * generation prompt that would come before it. */
bool chat_find_turn(const chat_format *self, const chat_input *chat, const jinja_output *whole, size_t index,
                    byte_range *turn, error *err);
bool chat_find_header(const chat_format *self, const chat_input *chat, const jinja_output *whole, size_t index,
                      byte_range turn, buffer *header);
