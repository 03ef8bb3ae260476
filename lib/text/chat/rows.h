/* A chat as rows to train on, in which all that it says is there, or else a refusal. docs/chat.md has the rules.
 *
 * Most chats are one row, with the ids of chat_encode. Where a template rewrites an earlier turn, that turn gets a row
 * in which it is the last. */
#pragma once

#include "text/chat/chat.h"

typedef struct {
    token_list ids;
    target_list targets;
} chat_row;

/* Ready when zeroed. */
typedef struct {
    VECTOR(chat_row) rows; /* in the order of their last turns */
    buffer text;           /* of them all */
    bool lacks_last_turns; /* those after the last answer, on which no target depends */
} chat_rows;

/* `learned` has a flag for each message, and at least one of the assistant's is true. Contents are text or null, and
 * calls have transformers' form. Free the result even on failure. */
bool chat_rows_make(const chat_template *template, token_encoder *encoder, const chat_input *chat, const bool *learned,
                    chat_rows *out, error *err);
void chat_rows_free(chat_rows *self);

/* Whether a prompt ends as the template ends one, and so has been through the template already. */
bool chat_prompt_is_rendered(const chat_template *template, const json_t *prompt);
/* The row of such a prompt and its answer. */
bool chat_rows_of_rendered(const chat_template *template, token_encoder *encoder, const json_t *prompt,
                           const json_t *answer, chat_rows *out, error *err);
