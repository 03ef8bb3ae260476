/* The Unigram model. Each token has a score, and a word is divided into the tokens whose scores have the highest sum
 * (Viterbi). A run of unknown characters is one unknown token, or its bytes under byte_fallback. */
#pragma once

#include "text/tokenizer/models/trie.h"

typedef struct {
    const vocabulary *vocabulary;
    token_trie trie;
    double *scores; /* by id */
    double unknown_score;
    int32_t unknown_id;
    int32_t byte_ids[256]; /* <0x00> to <0xFF>; -1 when absent or without byte_fallback */
} unigram_model;

/* Fills `tokens` too, and borrows it. Both start zeroed, and are to be freed after a failure too. */
bool unigram_read(unigram_model *self, const json_t *model, vocabulary *tokens, error *err);
void unigram_free(unigram_model *self);

/* The best division of a word up to some byte, by its last token. `size` is 0 while there is none. */
typedef struct {
    double score;
    int32_t id;
    uint32_t size;
} unigram_path;

typedef VECTOR(unigram_path) unigram_lattice;

/* Appends the ids of one word. The lattice is working memory, of 16 bytes for each byte of the word. */
void unigram_encode(const unigram_model *self, text_slice word, unigram_lattice *lattice, token_list *out);
