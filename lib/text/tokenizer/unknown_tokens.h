/* An encoder's vocabulary has only some scripts, and makes one unknown token of each word in another. A classifier
 * would train on such text, score it and answer it without a fault, having read none of it. */
#pragma once

#include "text/tokenizer/tokenizer.h"

#define USUAL_MAX_UNKNOWN "0.2"

/* The id that stands for what the tokenizer cannot spell; or -1. GPT-2's kind names its end token, and spells all. */
static inline int32_t tokenizer_unknown_id(const tokenizer *words) {
    const int32_t id = words ? tokenizer_named_id(words, "unk_token") : -1;
    return id < 0 || id == tokenizer_end_id(words) ? -1 : id;
}
