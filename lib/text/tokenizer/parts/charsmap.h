/* The Precompiled normalizer: SentencePiece's table of replacements, applied as the reference applies it.
 *
 * The table is base64 of a size in four bytes, a double-array trie of that size over the bytes of what is replaced, and
 * the replacements, each ended by a NUL. */
#pragma once

#include "text/tokenizer/parts/part.h"

typedef struct {
    char *bytes;
    size_t unit_count;       /* of the trie */
    text_slice replacements; /* within `bytes` */
} charsmap;

/* `self` starts zeroed, and is to be freed after a failure too. */
bool charsmap_read(charsmap *self, const json_t *part, error *err);
void charsmap_free(charsmap *self);

/* Appends to `out`. */
void charsmap_apply(const charsmap *self, text_slice text, buffer *out);
