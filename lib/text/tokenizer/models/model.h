/* The model of a tokenizer.json, which turns one word into ids: BPE, WordPiece or Unigram. */
#pragma once

#include "text/tokenizer/models/bpe.h"
#include "text/tokenizer/models/unigram.h"
#include "text/tokenizer/models/wordpiece.h"

typedef enum { TOKEN_MODEL_BPE, TOKEN_MODEL_WORDPIECE, TOKEN_MODEL_UNIGRAM, TOKEN_MODEL_OTHER } token_model_kind;

/* Only the model of its kind is read, and the others stay zeroed. It must not be moved once read. */
typedef struct {
    token_model_kind kind;
    vocabulary vocabulary;
    bpe_model bpe;
    wordpiece_model wordpiece;
    unigram_model unigram;
} token_model;

/* Older files state no type, so there the fields tell. */
token_model_kind token_model_kind_of(const json_t *root);
/* Refuses other models and options. It comes before all other reading, since no other refusal says as much. */
bool token_model_check(const json_t *root, error *err);
/* `self` starts zeroed, and is to be freed after a failure too. `byte_level` says that words come in that alphabet. */
bool token_model_read(token_model *self, const json_t *root, bool byte_level, error *err);
void token_model_free(token_model *self);

/* One thread's working memory, ready when zeroed. */
typedef struct {
    bpe_scratch bpe;
    unigram_lattice lattice;
} token_model_scratch;

void token_model_scratch_free(token_model_scratch *scratch);

/* Appends the ids of one word, which is not empty. */
void token_model_encode(const token_model *self, text_slice word, token_model_scratch *scratch, token_list *out);
