/* The BPE model of a tokenizer.json. A word starts as one symbol for each character; then the neighbours whose merge
 * has the lowest rank are joined, the leftmost first, until no merge applies. */
#pragma once

#include "text/tokenizer/tables.h"
#include "text/tokenizer/tokenizer.h"

typedef struct {
    const vocabulary *vocabulary;
    pair_table characters; /* (character, 0) to id */
    pair_table ranks;      /* (left id, right id) to the rank of their merge */
    token_list merged;     /* by rank, the id that the merge makes */
    pair_table joints;     /* (last character of the left, first of the right) of each merge */
    int32_t byte_ids[256]; /* <0x00> to <0xFF>; -1 when absent or without byte_fallback */
    int32_t unknown_id;    /* -1 drops unknown characters */
    bool spells_all_bytes, fuse_unknown, ignore_merges;
} bpe_model;

/* Refuses the options that are not built. */
bool bpe_check(const json_t *model, error *err);
/* `self` starts zeroed, and is to be freed after a failure too. It borrows `tokens`. `byte_level` says that words come
 * in that alphabet. */
bool bpe_read(bpe_model *self, const json_t *model, const vocabulary *tokens, bool byte_level, error *err);
void bpe_free(bpe_model *self);

typedef struct {
    int32_t id;
    int32_t previous, next; /* indexes, or -1 */
    int32_t rank;           /* of the merge with the next symbol, or -1 */
} bpe_symbol;

/* One thread's working memory, ready when zeroed. */
typedef struct {
    VECTOR(bpe_symbol) symbols;
    VECTOR(uint64_t) heap; /* rank above index */
} bpe_scratch;

void bpe_scratch_free(bpe_scratch *scratch);

/* Appends the ids of one word, in O(n log n) time. */
void bpe_encode(const bpe_model *self, text_slice word, bpe_scratch *scratch, token_list *out);

/* True when any word that has these two characters side by side can be encoded as two words, split between them. */
bool bpe_separates(const bpe_model *self, int32_t before, int32_t after);
