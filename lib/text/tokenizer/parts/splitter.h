/* Splitting a text at the matches of something: what Split, Digits, Punctuation, Metaspace and ByteLevel share. */
#pragma once

#include "text/tokenizer/parts/patterns.h"

/* What becomes of a match. The text between matches always makes pieces. */
typedef enum { SPLIT_ISOLATED, SPLIT_REMOVED, SPLIT_CONTIGUOUS, SPLIT_WITH_PREVIOUS, SPLIT_WITH_NEXT } split_behavior;

/* It seeks the first of these that is set: a known pattern, a regex, one character of some classes, or `character`. */
typedef struct {
    const known_pattern *pattern;
    struct re_pattern_buffer *regex; /* Oniguruma's */
    int classes;
    int32_t character;
    split_behavior behavior;
    bool invert; /* matches and the gaps between them change roles */
} splitter;

/* Makes `self`, whose behavior and invert are set, seek a regular expression or a literal text. */
bool splitter_seek(splitter *self, text_slice sought, bool literal, error *err);
void splitter_free(splitter *self);

/* Hands each piece to `take`, in order. None is empty. False if a regex gives up, as it does past Oniguruma's limit on
 * backtracking. */
typedef void piece_taker(void *context, text_slice piece);
bool splitter_run(const splitter *self, text_slice text, piece_taker *take, void *context);

seam_verdict splitter_judge(const splitter *self, const seam *place);
