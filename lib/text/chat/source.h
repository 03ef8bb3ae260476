/* What a tokenizer's folder says about chats: the templates' texts, and the special tokens that they may name. */
#pragma once

#include "text/tokenizer/tokenizer.h"

typedef struct {
    char *name; /* for errors; NULL when there is no such template */
    buffer text;
} template_source;

typedef struct {
    template_source plain, with_tools; /* transformers' "default" and "tool_use" */
    json_t *special_tokens;            /* from names such as "eos_token" to strings */
    bool is_default;                   /* the folder has no template, and `plain` is gradpipe's own */
    bool has_default_text;             /* is_default, or the folder is an export that carries that template */
} chat_source;

/* `self` starts zeroed, and is to be freed after a failure too. */
bool chat_source_read(chat_source *self, const tokenizer *tokens, error *err);
void chat_source_free(chat_source *self);
