/* Which of llama.cpp's tokenizers gives the ids of ours. A GGUF file holds no rules for splitting text, only the name
 * of some that llama.cpp has built in, and a wrong name changes the ids without a word. */
#pragma once

#include "base/text.h"
#include "text/tokenizer/pipeline.h"

typedef struct {
    /* gpt2 is byte-level BPE. The others put a mark for each space and fall back on bytes: llama merges by the tokens'
     * scores, as SentencePiece does, and gemma4 by a list. */
    const char *model;
    const char *pre;       /* the name of the splitting */
    prepend_scheme prefix; /* where our tokenizer puts a mark before text */
} gguf_splitting;

/* Refuses a tokenizer that has no equal there, and says which of its parts is the cause. */
bool gguf_splitting_find(const tokenizer *words, bool prefers_gemma4, gguf_splitting *out, text_list *notes,
                         error *err);
