/* The inside of a tokenizer, for the files of this folder.
 *
 * Text passes through the added tokens that are sought raw, the normalizer, the other added tokens, the pre-tokenizer
 * and the model, in that order. */
#pragma once

#include "base/file.h"
#include "text/added.h"
#include "text/bpe.h"
#include "text/detokenizer.h"
#include "text/pretokenizer.h"

struct tokenizer {
    added_tokens added;
    normalizer normalizer;
    pretokenizer pretokenizer;
    bpe_model model;
    detokenizer detokenizer;
    int32_t size, begin_id, end_id;
    uint64_t fingerprint;
    char *path;   /* of the tokenizer.json, absolute; NULL for `bytes` */
    char *folder; /* that it was opened from, even if that holds `bytes`; NULL for the word `bytes` */
    char *config; /* the text of a tokenizer_config.json, or NULL when the one beside `path` serves */
};

/* The tokenizer.json of `bytes`. A NUL follows it, and it lasts as long as the process. */
text_span builtin_tokenizer_text(void);
enum { BUILTIN_END_ID = 256 };

/* Sets end_id and config from the files beside `path`, once all else is read. */
bool companions_read(tokenizer *self, error *err);
/* Of a file in `folder`, which is not NULL. */
file_path companion_path(const tokenizer *self, const char *name);
/* The object in such a file as tokenizer_files would give it, with every number a real; NULL when there is no file.
 * It is to be released after a failure too. */
bool companions_settings(const tokenizer *self, const char *name, json_t **out, error *err);

/* As tokenizer.json spells it; `text` is NULL for an unknown id. */
text_span token_name(const tokenizer *self, int32_t id);
