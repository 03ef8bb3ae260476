/* transformers' tokenizer classes. Each has special tokens that it assumes, and builds a pipeline of its own around the
 * file's vocabulary; the generic class takes the file as it is. */
#pragma once

#include "text/tokenizer/tokenizer.h"

#define GENERIC_TOKENIZER_CLASS "PreTrainedTokenizerFast"

typedef struct {
    const char *name;
    /* What the setting add_prefix_space acts on: a ByteLevel, the mark for a space as in SentencePiece, or nothing. */
    enum { PREFIX_BYTE, PREFIX_MARK, PREFIX_NONE } prefix;
    struct {
        const char *key, *token;
    } assumed[8]; /* ends with a zeroed row */
    /* Whether its pipeline is this tokenizer's, but for the space before a text; NULL if that is never sure. */
    bool (*builds)(const tokenizer *self);
    const struct class_pipeline *pipeline; /* an encoder's, which is built here too and needs no `builds`; or NULL */
} tokenizer_class;

/* The class that AutoTokenizer takes; NULL for the generic one, and for those that are not known here. Either argument
 * may be NULL. */
const tokenizer_class *tokenizer_class_for(const char *named, const char *model_type);
/* Whether a model gets the types of the template, where no setting lists its inputs. `class` is what
 * tokenizer_class_for gave for `named`. A class that is not known here leaves the file as it is, with its types. */
bool tokenizer_class_gives_types(const tokenizer_class *class, const char *named);
/* Whether the class would give the ids of this tokenizer. `class` may be NULL. */
bool tokenizer_class_fits(const tokenizer_class *class, const tokenizer *self);
bool tokenizer_class_is_generic(const char *named);
