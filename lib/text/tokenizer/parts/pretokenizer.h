/* The pre_tokenizer of a tokenizer.json, as a list of simple steps. Each step works on each piece that the step
 * before it made, and the model gets the pieces of the last. */
#pragma once

#include "text/tokenizer/parts/part.h"
#include "text/tokenizer/parts/splitter.h"

enum { PRETOKENIZER_STEP_LIMIT = 32 };

typedef struct {
    enum {
        STEP_SPLIT,
        STEP_MARK,  /* turns spaces into `mark`, and by `scheme` puts one in front of a piece that has none there */
        STEP_SPELL, /* turns bytes into the ByteLevel alphabet; there is at most one */
    } kind;
    splitter split;
    int32_t mark;
    prepend_scheme scheme;
} pretokenizer_step;

typedef struct {
    pretokenizer_step steps[PRETOKENIZER_STEP_LIMIT];
    size_t count;
    bool byte_level;
} pretokenizer;

/* `self` starts zeroed, and is to be freed after a failure too. */
bool pretokenizer_read(pretokenizer *self, const json_t *root, error *err);
void pretokenizer_free(pretokenizer *self);

/* Does a STEP_MARK, appending to `out`. Only the first step is told a true origin; later ones get PIECE_INSIDE. */
void pretokenizer_mark(const pretokenizer_step *step, text_slice piece, piece_origin origin, buffer *out);

seam_verdict pretokenizer_judge(const pretokenizer *self, seam *place);
