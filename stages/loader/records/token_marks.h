/* A classifier has no label for each token, so that place holds what a pair of texts needs: the token's type, and the
 * text that it is from. The mark is the label XOR the id, which makes it 0 throughout a single text. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* No cut takes a special token. */
typedef enum { TOKEN_SPECIAL, TOKEN_OF_FIRST, TOKEN_OF_SECOND } token_role;

static inline int32_t token_marked(int32_t id, int32_t type, token_role role) {
    return id ^ (type << 2 | (int32_t)role);
}

static inline int32_t token_marked_type(int32_t id, int32_t label) {
    return (id ^ label) >> 2;
}

/* Cuts a marked record of more than `most` tokens as transformers' longest_first does, so that its first `most` ids and
 * labels are the row. False, with nothing changed, if it is no pair or its special tokens alone are too many. */
bool token_marks_cut(int32_t *ids, int32_t *labels, int64_t length, int64_t most);
