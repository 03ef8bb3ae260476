/* Added tokens: texts that are cut out and given their ids before the model sees the rest. Some are sought in the raw
 * text and the others in the normalized pieces between those; each kind has a matcher. */
#pragma once

#include "text/tokenizer/parts/normalizer.h"
#include "text/tokenizer/tables.h"

typedef struct {
    int32_t id;
    bool single_word, lstrip, rstrip, normalized, special;
    buffer pattern; /* the content, normalized if the token asks for that */
} added_token;

typedef struct {
    bool first_bytes[256];
    pair_table trie;       /* (node, byte) to node, from node 0; (node, TRIE_END) to the index of a token */
    pair_table neighbours; /* the pairs of characters between which no cut may fall */
    bool strips;
} added_matcher;

typedef struct {
    VECTOR(added_token) tokens;
    vocabulary contents; /* to indexes into `tokens` */
    pair_table by_id;    /* (id, 0) to the same */
    added_matcher raw, normalized;
    bool splits_special; /* so special tokens are ordinary text */
} added_tokens;

/* `self` starts zeroed but for splits_special, and is to be freed after a failure too. As in the reference, a token has
 * the id of its content in `known`, or else the next one after those; the id that the file states plays no part. */
bool added_read(added_tokens *self, const json_t *root, const vocabulary *known, const normalizer *rules, error *err);
void added_free(added_tokens *self);

bool added_has_special(const added_tokens *self);

/* -1, or a slice whose `text` is NULL, when there is no such token. */
int32_t added_id(const added_tokens *self, text_slice content);
text_slice added_content(const added_tokens *self, int32_t id);
text_slice added_pattern(const added_tokens *self, int32_t id);

/* A walk through one text: set the first three fields and zero the rest. */
typedef struct {
    const added_tokens *added;
    const added_matcher *matcher;
    text_slice text;
    size_t searched, taken, spaces_end;
    bool finished;
} added_scan;

/* Gives the ordinary text up to the next token, possibly empty, and that token's id, or -1. False after the end. */
bool added_next(added_scan *scan, text_slice *ordinary, int32_t *id);

/* False when the seam is unsafe. */
bool added_passes(const added_matcher *matcher, const seam *place);
