/* The normalizer of a tokenizer.json, as a list of simple steps. */
#pragma once

#include "text/tokenizer/parts/charsmap.h"
#include "text/tokenizer/parts/seam.h"

typedef struct {
    enum {
        NORMALIZE_NFC,
        NORMALIZE_PREPEND,
        NORMALIZE_REPLACE,
        NORMALIZE_MAP,
        NORMALIZE_STRIP,
        NORMALIZE_CHARSMAP
    } kind;
    buffer prefix;
    int32_t from, to;
    void (*map)(text_slice text, buffer *out); /* it changes no printable ASCII character, except for its case */
    bool strips_left, strips_right;
    charsmap charsmap;
} normalizer_step;

typedef VECTOR(normalizer_step) normalizer;

/* `self` starts zeroed, and is to be freed after a failure too. */
bool normalizer_read(normalizer *self, const json_t *root, error *err);
void normalizer_free(normalizer *self);

/* `text` is not empty. The result may be empty, and is `text` itself or lies in `scratch`. */
text_slice normalizer_apply(const normalizer *self, text_slice text, piece_origin origin, buffer scratch[2]);

/* Whether a step may remove characters. */
bool normalizer_drops(const normalizer *self);

/* False when the seam is unsafe. */
bool normalizer_passes(const normalizer *self, seam *place);
