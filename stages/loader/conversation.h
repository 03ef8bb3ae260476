/* Every form of chat (messages, ShareGPT, a prompt and its response, Alpaca) as the messages and tools that a chat
 * template takes. */
#pragma once

#include "fields.h"
#include "text/chat.h"

/* What a template has a place for. Many that have none leave it out without a word. */
typedef struct {
    bool tools, calls;
} tool_support;

tool_support conversation_try_tools(const chat_template *template, const tokenizer *words);

typedef struct {
    json_t *messages;
    json_t *tools;        /* NULL if there are none */
    VECTOR(bool) learned; /* for each of the assistant's turns: false if it is only context */
    bool has_calls;
} conversation;

/* `renders_calls` says that the template has a place for tool calls; without one, ShareGPT's stay the assistant's
 * text. Free the result even on failure. */
bool conversation_read(const json_t *record, const record_fields *fields, bool renders_calls, conversation *out,
                       error *err);
void conversation_free(conversation *self);
