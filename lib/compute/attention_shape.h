/* What the attention kernels compute: attention within each record, over rows of queries, keys and values. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/portable.h"

typedef struct {
    int64_t heads, kv_heads, head_width;
    int64_t window;   /* query i sees key j only when |i - j| < window; 0 means no limit */
    float scale;      /* of the dot products */
    float score_cap;  /* unless 0, a scaled product s becomes score_cap * tanh(s / score_cap), before ALiBi */
    bool alibi;       /* a score falls with the distance, by its head's slope */
    bool interleaved; /* a row is [head][query, key, value], rather than all queries, all keys, all values */
    /* A query also sees the keys after it, as in an encoder; else only j <= i. Not with ALiBi. */
    bool bidirectional;
    /* Under tensor parallelism: the model's heads before and after these. */
    int32_t heads_before, heads_after;
} attention_layout;

typedef struct {
    attention_layout layout;
    int64_t tokens, records;
    int64_t longest_record; /* on a GPU it may be rounded up */
} attention_shape;

PORTABLE int64_t attention_qkv_width(const attention_layout *layout) {
    return (layout->heads + 2 * layout->kv_heads) * layout->head_width;
}

/* Where a head's query, and the key and value that it reads, start in a row. */
typedef struct {
    int64_t query, key, value;
} head_columns;

PORTABLE int64_t attention_query_column(const attention_layout *layout, int64_t head) {
    return head * layout->head_width * (layout->interleaved ? 3 : 1);
}

PORTABLE head_columns attention_columns(const attention_layout *layout, int64_t head) {
    const int64_t width = layout->head_width;
    head_columns at;
    at.query = attention_query_column(layout, head);
    at.key =
        layout->interleaved ? at.query + width : (layout->heads + head / (layout->heads / layout->kv_heads)) * width;
    at.value = at.key + (layout->interleaved ? 1 : layout->kv_heads) * width;
    return at;
}

/* The first key that `query` sees, counting from the start of its record. */
PORTABLE int64_t attention_first_key(const attention_layout *layout, int64_t query) {
    return layout->window && query >= layout->window ? query - layout->window + 1 : 0;
}

/* How many keys after itself a query sees, if its record has them. */
PORTABLE int64_t attention_keys_ahead(const attention_layout *layout) {
    const int64_t unlimited = INT32_MAX / 2; /* a position may be added to it in an int */
    return !layout->bidirectional ? 0 : layout->window && layout->window < unlimited ? layout->window - 1 : unlimited;
}

/* The score of key j for query i gains slope * (j - i). */
PORTABLE float attention_slope(const attention_layout *layout, int64_t head) {
    if (!layout->alibi)
        return 0;
    int64_t power = 1;
    head += layout->heads_before;
    while (2 * power <= layout->heads_before + layout->heads + layout->heads_after)
        power *= 2;
    return exp2f((float)(head < power ? -8 * (head + 1) : -4 * (2 * (head - power) + 1)) / (float)power);
}
