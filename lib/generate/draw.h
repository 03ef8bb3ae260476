/* Drawing a token from logits, in time linear in the vocabulary: nothing is sorted. */
#pragma once

#include <stdint.h>

/* They apply in this order, as in transformers. Of equal logits, the lower id counts as the likelier. */
typedef struct {
    double temperature; /* 0 takes the likeliest */
    int64_t top_k;      /* 0 for all */
    double top_p;       /* keeps the fewest whose probabilities add up to this; 1 for all */
    double min_p;       /* keeps those with this share of the greatest probability */
} draw_rules;

/* A NaN counts as minus infinity. The result follows from the arguments alone. */
int32_t draw_token(draw_rules rules, const float *logits, int32_t count, uint64_t key);
