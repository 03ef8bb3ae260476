/* The inside of a tokenizer, for the files of this folder.
 *
 * Text passes through the added tokens that are sought raw, the normalizer, the other added tokens, the pre-tokenizer
 * and the model, in that order. */
#pragma once

#include "base/file.h"
#include "text/tokenizer/models/model.h"
#include "text/tokenizer/parts/added.h"
#include "text/tokenizer/parts/detokenizer.h"
#include "text/tokenizer/parts/postprocessor.h"
#include "text/tokenizer/parts/pretokenizer.h"
#include "text/tokenizer/settings/tokenizer_class.h"

struct tokenizer {
    added_tokens added;
    normalizer normalizer;
    pretokenizer pretokenizer;
    token_model model;
    postprocessor postprocessor;
    detokenizer detokenizer;
    int32_t size, begin_id, end_id;
    token_list closing_ids;
    uint64_t file_hash;
    bool gives_types;                 /* a model that has token types gets the template's */
    bool is_bytes;                    /* so each byte is its own id */
    char *path;                       /* of the tokenizer.json or vocab.txt, absolute; NULL for the word `bytes` */
    char *folder;                     /* that holds it */
    char *adapter_folder;             /* whose own settings or templates come first; or NULL */
    json_t *settings;                 /* tokenizer_config.json, with what the older files and the class add to it */
    bool has_implied_settings;        /* that no file states */
    const tokenizer_class *rebuilder; /* the encoder's class whose parts replace the file's; or NULL */
    json_t *amendments;               /* the parts of tokenizer.json that the settings changed, by name */
};

const tokenizer *token_encoder_tokenizer(const token_encoder *encoder);

/* The tokenizer.json of `bytes`. A NUL follows it, and it lasts as long as the process. */
text_slice builtin_tokenizer_text(void);
enum { BUILTIN_END_ID = 256 };

/* Reads the settings, adds the `extra` special tokens to them, and changes `root`, the tokenizer.json, as they say. */
bool companions_apply(tokenizer *self, json_t *root, const text_list *extra, error *err);
/* Sets end_id, once all else is read. */
bool companions_find_end(tokenizer *self, error *err);
/* Where such a file is looked for, given that `folder` is not NULL. */
const char *companion_folder(const tokenizer *self, const char *name);
file_path companion_path(const tokenizer *self, const char *name);
/* The object in such a file; NULL when there is no file. */
bool companion_read(const tokenizer *self, const char *name, json_t **out, error *err);
/* The same, but tokenizer_config.json has all the settings. It is to be released after a failure too. */
bool companions_settings(const tokenizer *self, const char *name, json_t **out, error *err);
/* The string of a token that settings give as a string or as an object; else NULL. */
json_t *companion_token_text(const json_t *token);
/* The id of the token that `key` names, or -1. */
int32_t companion_named_id(const tokenizer *self, const json_t *settings, const char *key);
/* The companion files that there are. */
text_list tokenizer_file_names(const tokenizer *self);

/* `class` may be NULL, and so may `added`, the content of added_tokens.json. */
bool amendments_make(tokenizer *owner, json_t *root, const tokenizer_class *class, json_t *added, error *err);
/* Gives `root` the post_processor of the rebuilder, if any, once the added tokens have their ids. */
void amendments_frame(tokenizer *self, json_t *root);
/* Writes the ids into the added tokens of `amendments`, once they are known. */
void amendments_number_tokens(tokenizer *self);

/* As tokenizer.json spells it; `text` is NULL for an unknown id. */
text_slice token_name(const tokenizer *self, int32_t id);
