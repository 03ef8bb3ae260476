/* Chats to token ids through the model's own template, as transformers' apply_chat_template does it, and which of
 * those ids a model should learn. docs/chat.md has the rules.
 *
 * A chat_template is immutable once open and may be shared between threads; each brings its own encoder. */
#pragma once

#include "text/tokenizer/tokenizer.h"

typedef struct chat_template chat_template;
typedef VECTOR(bool) target_list;

/* What strftime_now tells a template in training, so that a chat's ids never change: 2026-01-01 00:00 UTC. */
enum { CHAT_TRAINING_UNIX_SECONDS = 1767225600 };

/* Reads the template and the special tokens that lie beside the tokenizer, which is borrowed. `bytes`, and a folder
 * with no template, get the default one, which ends a turn with the end-of-text token. Fails for a template that
 * cannot be rendered, or when the default is due and there is no such token: a failure matters only to chats. */
bool chat_open(const tokenizer *tokens, chat_template **out, error *err);
void chat_free(chat_template *self);

/* True when the tokenizer came with no template. An export then needs chat_text as its chat_template.jinja. */
bool chat_is_default(const chat_template *self);
const char *chat_text(const chat_template *self);
/* The id that ends an assistant's turn, at which generation stops; -1 when the template ends it with plain text. */
int32_t chat_end_id(const chat_template *self);
/* That plain text, without the white space around it; empty if a token ends the turn, or nothing does. */
const char *chat_plain_end(const chat_template *self);
/* Appends the id that ends a turn, and those with which the template ends a tool call or an earlier answer instead. */
void chat_add_stop_ids(const chat_template *self, token_list *ids);
/* Changes whenever the ids or targets of any chat could. It covers tokenizer_fingerprint. */
uint64_t chat_fingerprint(const chat_template *self);

/* Which parts of a chat a template can write, and in which form. Many templates silently leave out the rest. */
typedef struct {
    bool tools, calls;
    bool arguments_as_text;     /* a call's arguments must be JSON text, and not an object */
    bool null_content;          /* a turn that only calls must have null for its content, and not "" */
    const char *reasoning;      /* the field of a message that it writes as reasoning, or NULL */
    const char *call_reasoning; /* or else one that it writes only in a turn with tool calls */
    bool strips_reasoning;      /* it cuts what precedes </think> even from the last turn */
} chat_places;

chat_places chat_places_of(const chat_template *self, bool has_tools);

/* The field for this message's reasoning, or NULL. */
static inline const char *chat_reasoning_field(const chat_places *places, const json_t *message) {
    return places->call_reasoning && json_array_size(json_object_get(message, "tool_calls")) ? places->call_reasoning
                                                                                             : places->reasoning;
}

typedef struct {
    const json_t *messages;  /* an array of objects, each with a `role` */
    const json_t *tools;     /* an array, null or NULL */
    int64_t unix_seconds;    /* for strftime_now, which shows it in UTC */
    const json_t *variables; /* further ones for the template, such as enable_thinking: an object or NULL */
} chat_input;

/* Whether the template has this name anywhere, and so may read a variable of that name. */
bool chat_mentions(const chat_template *self, const char *name);

/* Appends the chat's ids, which are complete (add no BOS or end-of-text), and a flag for each: true for the
 * assistant's text, reasoning and tool calls and for the token that ends its turn. A chat may have no target. A failure
 * appends nothing and is ERR_INPUT, with the template's file and line; the caller adds the record's. */
bool chat_encode(const chat_template *self, token_encoder *encoder, chat_input chat, token_list *ids,
                 target_list *targets, error *err);

/* As chat_encode with add_generation_prompt: the ids that the assistant's next turn follows. */
bool chat_encode_prompt(const chat_template *self, token_encoder *encoder, chat_input chat, token_list *ids,
                        error *err);
