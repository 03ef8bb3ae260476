/* Text to token ids and back, exactly as the `tokenizers` library does it for a tokenizer.json, with the
 * tokens and settings that transformers takes from the files beside it.
 *
 * A tokenizer is immutable once open and may be shared between threads; each thread encodes with its own encoder. */
#pragma once

#include "base/json.h"
#include "base/text.h"
#include "text/unicode.h"

typedef struct tokenizer tokenizer;
typedef struct token_encoder token_encoder;
typedef VECTOR(int32_t) token_list;

/* `source` is "bytes", a tokenizer.json, BERT's vocab.txt, or a folder that holds one. A part that is not supported is
 * refused by name, with the file. docs/tokenizer.md lists the parts. */
bool tokenizer_open(const char *source, tokenizer **out, error *err);
/* The same, with the settings or the chat templates that an adapter's folder has, unless that is NULL or empty. */
bool tokenizer_open_adapted(const char *source, const char *adapter_folder, tokenizer **out, error *err);
/* Replaces the tokenizer by one of the same files with more special tokens, as transformers' add_special_tokens gives
 * it. One that the vocabulary has keeps its id, and the others get the next free ones. A failure leaves it as it was.
 */
bool tokenizer_extend(tokenizer **self, const text_list *tokens, error *err);
void tokenizer_free(tokenizer *self);

/* The highest id plus one. */
int32_t tokenizer_size(const tokenizer *self);
/* The id that the tokenizer itself puts before a text, or -1. */
int32_t tokenizer_begin_id(const tokenizer *self);
/* The end-of-text id, or -1 when the files do not tell. */
int32_t tokenizer_end_id(const tokenizer *self);
/* The ids that the tokenizer itself puts after a text. */
const token_list *tokenizer_closing_ids(const tokenizer *self);
/* The id of the token that a setting such as pad_token names, or -1. */
int32_t tokenizer_named_id(const tokenizer *self, const char *key);
/* The id of the token that tokenizer.json spells so, or -1. */
int32_t tokenizer_token_id(const tokenizer *self, const char *token);
/* Whether naming it as the padding would leave the ids of every text as they are. */
bool tokenizer_can_pad_with(const tokenizer *self, int32_t id);
/* Whether its model_input_names, or else BERT's class, ask for token types. */
bool tokenizer_states_types(const tokenizer *self);
/* A setting such as model_max_length, or NULL. */
const json_t *tokenizer_setting(const tokenizer *self, const char *key);

/* Changes whenever the ids of any text, or the ids above, could. */
uint64_t tokenizer_fingerprint(const tokenizer *self);
/* Of tokenizer.json and the end id alone. For most tokenizers it is the fingerprint too. */
uint64_t tokenizer_file_fingerprint(const tokenizer *self);

/* The model that a tokenizer is exported with. */
typedef struct {
    const char *model_type;    /* or NULL */
    int64_t classified_tokens; /* the most that a classifier reads of a text; 0 for a language model */
    int32_t pad_id;            /* a classifier's, or -1 */
    bool drops_closing;        /* the classifier reads its texts without the closing ids */
    bool takes_types;          /* the model has more than one token type */
} tokenizer_use;

/* What a model folder needs so that AutoTokenizer gives this tokenizer's ids: a new object from file name to what
 * model_file_content takes. */
json_t *tokenizer_files(const tokenizer *self, const tokenizer_use *use);

/* Writes those files into `folder`. What a classifier needs stays as the settings have it. */
bool tokenizer_write(const tokenizer *self, const char *model_type, bool takes_types, const char *folder, error *err);

/* An encoder borrows its tokenizer. It gathers a cache of words, up to 4 MiB, so keep it from one text to the next. */
token_encoder *token_encoder_new(const tokenizer *self);
void token_encoder_free(token_encoder *encoder);

/* Appends the ids of `text`, which is valid UTF-8 and may hold NULs. No special tokens are added.
 * `continues` says that the text follows a place chosen by tokenizer_cut. False if a regular expression of the
 * tokenizer's gives up on this text; what was appended then means nothing, and the encoder is still good. */
bool token_encode(token_encoder *encoder, const char *text, size_t size, bool continues, token_list *out);
/* Puts that failure into words, and is false. */
bool token_encoder_refuse(const token_encoder *encoder, error *err);

typedef struct {
    size_t most;    /* tokens, the special ones included; 0 for no limit */
    bool keeps_end; /* of a text that is cut, as under the truncation_side left */
} token_limit;

/* Ready when zeroed, and may be used again. */
typedef struct {
    token_list ids;
    token_list types; /* one for each id; all 0 if the tokenizer's settings give a model no token_type_ids */
    size_t dropped;   /* how many tokens of the texts were cut off */
    size_t starts[2], lengths[2]; /* of each text among the ids */
} token_row;

/* Replaces `out` by one text, or by a pair if `second.text` is not NULL, with the special tokens that the tokenizer
 * puts around them: transformers' tokenizer(first, second, truncation="longest_first", max_length=limit.most). Fails if
 * the special tokens alone exceed the limit, if there is no template for a pair, or as token_encode does. */
bool token_encode_row(token_encoder *encoder, text_slice first, text_slice second, token_limit limit, token_row *out,
                      error *err);
void token_row_free(token_row *row);
/* Lowers the lengths of two texts to what longest_first keeps of them in `room` tokens. */
void token_share_longest_first(size_t room, size_t kept[2]);

/* Lets a long document be encoded in pieces, on many threads. `text` is part of one, from its start or an earlier cut
 * up to any byte, and is not yet validated. Returns a late offset at which cutting changes no id, whatever follows;
 * 0 if there is none, which takes a pass over the whole text to learn. */
size_t tokenizer_cut(const tokenizer *self, const char *text, size_t size);

/* Appends the bytes that `ids` stand for, special tokens included; they may end inside a character. The bytes of a
 * list's prefix are a prefix of the list's bytes. Unknown ids give nothing. */
void tokenizer_decode(const tokenizer *self, const int32_t *ids, size_t count, buffer *out);
