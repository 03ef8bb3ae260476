/* Text to token ids and back, exactly as the `tokenizers` library does it for a tokenizer.json.
 *
 * A tokenizer is immutable once open and may be shared between threads; each thread encodes with its own encoder. */
#pragma once

#include "base/json.h"

typedef struct tokenizer tokenizer;
typedef struct token_encoder token_encoder;
typedef VECTOR(int32_t) token_list;

/* `source` is "bytes", a tokenizer.json, or a folder that holds one. A part that is not supported is refused by
 * name, with the file. docs/tokenizer.md lists the parts. */
bool tokenizer_open(const char *source, tokenizer **out, error *err);
void tokenizer_free(tokenizer *self);

/* The highest id plus one. */
int32_t tokenizer_size(const tokenizer *self);
/* The id that the tokenizer itself puts before a text, or -1. */
int32_t tokenizer_begin_id(const tokenizer *self);
/* The end-of-text id, or -1 when the files do not tell. */
int32_t tokenizer_end_id(const tokenizer *self);
/* Changes whenever the ids of any text, or the two ids above, could: it hashes the file's bytes and the end id. */
uint64_t tokenizer_fingerprint(const tokenizer *self);

/* What a model folder needs so that transformers loads this tokenizer: a new object from file name to
 * {"path": FILE} or {"text": CONTENT}. A folder made of these opens with the same fingerprint, unless a config.json
 * there gives an end id to a tokenizer that has none. */
json_t *tokenizer_files(const tokenizer *self);

/* An encoder borrows its tokenizer. It gathers a cache of words, up to 4 MiB, so keep it from one text to the next. */
token_encoder *token_encoder_new(const tokenizer *self);
void token_encoder_free(token_encoder *encoder);

/* Appends the ids of `text`, which is valid UTF-8 and may hold NULs. No special tokens are added.
 * `continues` says that the text follows a place chosen by tokenizer_cut. False if a regular expression of the
 * tokenizer's gives up on this text; what was appended then means nothing, and the encoder is still good. */
bool token_encode(token_encoder *encoder, const char *text, size_t size, bool continues, token_list *out);
/* Puts that failure into words, and is false. */
bool token_encoder_refuse(const token_encoder *encoder, error *err);

/* Lets a long document be encoded in pieces, on many threads. `text` is part of one, from its start or an earlier cut
 * up to any byte, and is not yet validated. Returns a late offset at which cutting changes no id, whatever follows;
 * 0 if there is none, which takes a pass over the whole text to learn. */
size_t tokenizer_cut(const tokenizer *self, const char *text, size_t size);

/* Appends the bytes that `ids` stand for, special tokens included; they may end inside a character. The bytes of a
 * list's prefix are a prefix of the list's bytes. Unknown ids give nothing. */
void tokenizer_decode(const tokenizer *self, const int32_t *ids, size_t count, buffer *out);
