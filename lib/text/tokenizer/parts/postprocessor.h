/* The post_processor of a tokenizer.json: the special tokens around one text or a pair, and the type of each token. */
#pragma once

#include "text/tokenizer/parts/part.h"
#include "text/tokenizer/tokenizer.h"

enum { TEMPLATE_FIRST_TEXT = -1, TEMPLATE_SECOND_TEXT = -2 };

typedef struct {
    int32_t id; /* of a special token, or one of the two above */
    int32_t type;
} template_item;

typedef VECTOR(template_item) token_template;

typedef struct {
    token_template single; /* has the text once, and at most one token before it */
    token_template pair;   /* has each text once; empty if the file's cannot be used */
} postprocessor;

/* `self` starts zeroed, and is to be freed after a failure too. Every id must be below `size`. */
bool postprocessor_read(postprocessor *self, const json_t *root, int32_t size, error *err);
void postprocessor_free(postprocessor *self);

/* How many of its items are special tokens. */
size_t template_special_count(const token_template *items);
