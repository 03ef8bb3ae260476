/* The normalizer of a tokenizer.json: any sequence of NFC, Prepend and Replace. */
#pragma once

#include "text/tokenizer/parts/part.h"
#include "text/tokenizer/parts/seam.h"

typedef struct {
    enum { NORMALIZE_NFC, NORMALIZE_PREPEND, NORMALIZE_REPLACE } kind;
    buffer prefix;
    int32_t from, to;
} normalizer_step;

typedef VECTOR(normalizer_step) normalizer;

/* `self` starts zeroed, and is to be freed after a failure too. */
bool normalizer_read(normalizer *self, const json_t *root, error *err);
void normalizer_free(normalizer *self);

/* `text` is not empty. The result is `text` itself or lies in `scratch`. */
text_slice normalizer_apply(const normalizer *self, text_slice text, piece_origin origin, buffer scratch[2]);

/* False when the seam is unsafe. */
bool normalizer_passes(const normalizer *self, seam *place);
