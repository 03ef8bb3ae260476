/* The tokens that a tuning added to its tokenizer. The weights know each by its id, so any other tokenizer that is used
 * with them must give it that id too. */
#pragma once

#include "text/tokenizer/tokenizer.h"

/* Where some weights have their own tokenizer. */
typedef struct {
    const char *folder, *adapter_folder; /* as tokenizer_open_adapted takes them */
    const char *base_folder;             /* of an adapter's base; or NULL */
    bool is_continued;                   /* a branch goes on from them, so every added token counts */
} tuned_source;

typedef struct {
    tokenizer *own;   /* NULL if the weights have none that can be read */
    text_list tokens; /* in the order of their ids */
} tuned_tokens;

/* For an adapter they are those that its base lacks, and for a whole model those that its run added. */
tuned_tokens tuned_tokens_read(tuned_source source);
void tuned_tokens_free(tuned_tokens *self);

/* A new list of those that `other` does not find in a text, or gives another id. */
text_list tuned_tokens_lacked(const tuned_tokens *self, const tokenizer *other);
/* Refuses a tokenizer that lacks any, and names the first. */
bool tuned_tokens_check(const tuned_tokens *self, const tokenizer *other, error *err);
