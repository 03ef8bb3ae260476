/* The regular expressions of the common tokenizers, written out as code. That is several times faster than a regex
 * engine, takes linear time, follows the reference's Unicode version, and tells where a text can be cut. */
#pragma once

#include "text/tokenizer/parts/seam.h"
#include "text/unicode.h"

typedef struct {
    const char *name, *regex;
    bool covers; /* its matches leave no gaps */
    /* The end of the match that starts at `at`, or `at` when there is none. */
    size_t (*match)(text_slice text, size_t at);
    /* True when a match ends at the seam, and no match on either side depends on the other. */
    bool (*separates)(const seam *place);
} known_pattern;

/* The one built into ByteLevel. */
extern const known_pattern pattern_gpt2;
extern const known_pattern pattern_qwen, pattern_qwen3_5;

/* NULL when `regex` is not known. */
const known_pattern *pattern_find(text_slice regex);
