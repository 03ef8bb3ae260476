/* Every form of chat (messages, ShareGPT, a prompt and its response, Alpaca) as the messages and tools that a chat
 * template takes. */
#pragma once

#include "text/chat/chat.h"
#include "unused_fields.h"

typedef struct {
    json_t *messages;
    json_t *tools;        /* NULL if there are none */
    json_t *variables;    /* for the template, or NULL */
    VECTOR(bool) learned; /* by message: false for all that is only context */
    bool has_named_reasoning;
} conversation;

/* Reasoning and calls get the form that `template` has a place for. The account is told what was used. Free the result
 * even on failure. */
bool conversation_read(const json_t *record, const record_fields *fields, const chat_template *template,
                       field_account *account, conversation *out, error *err);
void conversation_free(conversation *self);

/* It borrows from `self`. */
chat_input conversation_input(const conversation *self);
bool conversation_has_target(const conversation *self);
