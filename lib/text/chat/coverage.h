/* Which of a text's tokens cover given bytes of it. */
#pragma once

#include "text/chat/chat.h"
#include "text/unicode.h"

/* The bytes [start, end), which are whole characters. */
typedef struct {
    size_t start, end;
} byte_range;

typedef VECTOR(byte_range) range_list;

/* As token_encode, and appends a flag for each id: whether any of its bytes lies in one of `ranges`, which are in
 * order and do not overlap. A failure appends nothing. The time is linear in the text's size if tokenizer_cut finds
 * places in it. */
bool coverage_encode(const tokenizer *tokens, token_encoder *encoder, text_slice text, bool continues,
                     const byte_range *ranges, size_t range_count, token_list *ids, target_list *covered);
