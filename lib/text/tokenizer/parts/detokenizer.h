/* The decoder of a tokenizer.json: from the names of tokens to the bytes that they stand for.
 *
 * It may have, in this order, one of Replace and Metaspace, one of ByteLevel and ByteFallback, Fuse, and a Strip of the
 * start; or else WordPiece alone. Bytes that are not UTF-8 are kept, where the reference gives U+FFFD. */
#pragma once

#include "text/tokenizer/parts/part.h"

typedef enum { DECODE_NOTHING, DECODE_REPLACE, DECODE_BYTES, DECODE_FUSE, DECODE_STRIP } decode_stage;

typedef struct {
    decode_stage last_stage;
    bool absent;      /* the names are joined with spaces */
    int32_t from, to; /* equal when nothing is replaced */
    bool drops_first; /* `from` is dropped from the first token */
    bool byte_level, byte_fallback, fused;
    char stripped;
    size_t strip_limit;
    bool joins_pieces, cleans_up; /* WordPiece */
    char piece_prefix[32];
} detokenizer;

/* `self` starts zeroed. */
bool detokenizer_read(detokenizer *self, const json_t *root, error *err);

/* Appends the bytes of one token. */
void detokenizer_append(const detokenizer *self, text_slice name, bool is_first, buffer *out);
/* Finishes the text that begins at `start` of `out`. */
void detokenizer_strip(const detokenizer *self, buffer *out, size_t start);
