/* A classifier has no label for each token, so that place holds what a pair of texts needs: the token's type, and the
 * text that it is from. The mark is the label XOR the id, which makes it 0 throughout a single text. */
#pragma once

#include "text/tokenizer/tokenizer.h"

/* No cut takes a special token. */
typedef enum { TOKEN_SPECIAL, TOKEN_OF_FIRST, TOKEN_OF_SECOND } token_role;

static inline int32_t token_marked(int32_t id, int32_t type, token_role role) {
    return id ^ (type << 2 | (int32_t)role);
}

static inline int32_t token_marked_type(int32_t id, int32_t label) {
    return (id ^ label) >> 2;
}

/* Gives each token its role, in ids that came with nothing but their types. Ids of several types are a pair, in which
 * the tokens that open and close a text are special. False, with nothing changed, for a single text. `words` may be
 * NULL. */
bool token_marks_find_pair(const tokenizer *words, const int32_t *ids, int32_t *labels, size_t length);

/* What a cut keeps. */
typedef struct {
    int64_t closing_count; /* of ids that the tokenizer puts after a text */
    int32_t begin_id;      /* that it puts before one, or -1 */
    bool keeps_end;        /* of each text, as under the truncation_side left */
} token_cut;

/* `words` may be NULL. */
token_cut token_cut_of(const tokenizer *words);

/* Cuts a marked record of more than `most` tokens, so that its first `most` ids and labels are the row. A pair is cut
 * as by transformers' longest_first. A single text, or a pair whose special tokens alone are too many, keeps the tokens
 * that stand around it, unless those would fill the row. */
void token_marks_cut(int32_t *ids, int32_t *labels, int64_t length, int64_t most, token_cut how);
