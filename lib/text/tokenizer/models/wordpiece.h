/* The WordPiece model. It takes the longest token that starts a word, and then again and again the longest that goes on
 * from there; those have a prefix, usually ##. A word that is too long or cannot be finished is one unknown token. */
#pragma once

#include "text/tokenizer/models/trie.h"

typedef struct {
    token_trie trie;
    int32_t continuing; /* the node after the prefix, or -1 */
    int32_t unknown_id;
    size_t most_characters;
} wordpiece_model;

/* `self` starts zeroed, and is to be freed after a failure too. */
bool wordpiece_read(wordpiece_model *self, const json_t *model, const vocabulary *tokens, error *err);
void wordpiece_free(wordpiece_model *self);

/* Appends the ids of one word. */
void wordpiece_encode(const wordpiece_model *self, text_slice word, token_list *out);
