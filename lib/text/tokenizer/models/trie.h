/* A vocabulary as a tree of characters, in which one walk finds every token that starts at a place in a word. */
#pragma once

#include "text/tokenizer/tables.h"
#include "text/tokenizer/tokenizer.h"

/* A walk may start at every character of a word, so this bounds the time that a character can take. */
enum { TRIE_TOKEN_BYTES = 1024, TRIE_ROOT = 0 };

typedef struct {
    pair_table children; /* (node, character) to node */
    token_list ids;      /* by node, the token that ends there, or -1 */
} token_trie;

/* `self` starts zeroed, and is to be freed after a failure too. Of two ids with one text, the higher counts. */
bool trie_build(token_trie *self, const vocabulary *tokens, error *err);
void trie_free(token_trie *self);

/* The node after the character at `*at`, which moves past it; -1 when no token goes on that way. */
static inline int32_t trie_step(const token_trie *self, int32_t node, text_slice text, size_t *at) {
    return pair_table_get(&self->children, node, unicode_next(text.text, at));
}
