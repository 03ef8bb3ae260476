/* The kernels of generation, which go on with records whose earlier tokens a cache stands for. Part of kernels.h.
 *
 * On a CPU a token's result does not depend on the other records, nor on how its own record was cut into passes.
 * Attention and the convolution also give it the bits that their kernels for whole records give. */
#pragma once

/* A pass holds the next few tokens of each record: at least one. */
typedef struct {
    int64_t tokens, records;
    int64_t longest_record;   /* with its earlier tokens */
    const int32_t *offsets;   /* [records + 1] */
    const int32_t *positions; /* [tokens]; a record whose first is 0 has nothing cached */
} resumed_records;

/* ---- Attention over a KV cache in pages ---- */

enum { PAGE_TOKENS = 32 };

/* One layer's part of a page has, for each key-value head, the keys as [head_width, PAGE_TOKENS] and then the values as
 * [PAGE_TOKENS, head_width]. So neighbouring lanes take neighbouring keys, and neighbouring columns of a value. */
typedef struct {
    activation *first; /* the layer's part of page 0 */
    int64_t stride;    /* from one page to the next */
    const int32_t
        *table; /* [records, table_stride]: a record's pages in order; any number for one that no query sees */
    int64_t table_stride;
} kv_pages;

PORTABLE int64_t page_elements(const attention_layout *layout) {
    return layout->kv_heads * 2 * layout->head_width * PAGE_TOKENS;
}

/* Where a head's keys start in a record's page number `page`, counted from `first`. */
PORTABLE int64_t page_keys_at(const kv_pages *pages, int64_t width, int64_t record, int64_t page, int64_t kv_head) {
    return pages->table[record * pages->table_stride + page] * pages->stride + kv_head * 2 * width * PAGE_TOKENS;
}

typedef struct {
    resumed_records of;
    attention_layout layout; /* not bidirectional */
    const activation *qkv;
    int64_t qkv_stride;
    kv_pages pages;
} paged_tokens;

/* Copies the tokens' keys and values into their pages. */
typedef paged_tokens store_pages_args;

/* Takes only the queries from `qkv`: all keys and values, the tokens' own too, are in the pages. */
typedef struct {
    paged_tokens in;
    const float *sinks; /* [heads] or NULL */
    activation *out;    /* [tokens, heads * head_width] */
    float *workspace;   /* paged_workspace_floats for each thread of a CPU; a GPU needs none */
} paged_attention_args;

enum { PAGED_STRIP = 48 }; /* how many queries a CPU's thread takes at once */

PORTABLE int64_t paged_score_stride(int64_t longest_record) {
    return (longest_record / PAGE_TOKENS + 2) * PAGE_TOKENS + 16; /* the last term keeps rows off the same cache sets */
}

PORTABLE int64_t paged_workspace_floats(const attention_layout *layout, int64_t longest_record) {
    return PAGED_STRIP * (paged_score_stride(longest_record) + 2 * layout->head_width);
}

/* The queries that share a record and a key-value head are numbered token by token, and cut into strips. Each strip has
 * a *slot* that follows from the offsets alone, at the price of one slot a record that may be empty. */
typedef struct {
    int64_t record, first, count; /* a count below 1 means that the slot is empty */
} query_strip;

PORTABLE int64_t query_strip_slots(const resumed_records *of, int64_t group, int64_t size) {
    return of->tokens * group / size + of->records;
}

PORTABLE query_strip query_strip_at(const resumed_records *of, int64_t group, int64_t size, int64_t slot) {
    int64_t low = 0, high = of->records;
    while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        if (of->offsets[middle] * group / size + middle <= slot)
            low = middle;
        else
            high = middle;
    }
    query_strip strip;
    strip.record = low;
    strip.first = (slot - low - of->offsets[low] * group / size) * size;
    const int64_t left = (of->offsets[low + 1] - of->offsets[low]) * group - strip.first;
    strip.count = left < size ? left : size;
    return strip;
}

/* ---- Layers that keep a state of a fixed size ---- */

typedef struct {
    float *first;         /* the layer's part of slot 0 */
    int64_t stride;       /* from one slot to the next */
    const int32_t *slots; /* [records] */
} record_states;

PORTABLE float *record_state(const record_states *states, int64_t record) {
    return states->first + states->slots[record] * states->stride;
}

/* causal_convolve. A state is [taps - 1, channels]: the latest inputs times their gate, the last one first. Those from
 * before the record's start are zeros. */
typedef struct {
    resumed_records records;
    causal_convolution of;
    record_states states;
    activation *out;
} resume_convolution_args;

/* delta_rule, token by token. A state is [value_heads, key_width, value_width]. */
typedef struct {
    resumed_records of;
    delta_layout layout;
    const activation *qkv, *ab;
    const float *a_log, *dt_bias;
    record_states states;
    activation *out;
} resume_delta_rule_args;

#define CACHE_KERNELS(K) K(store_pages) K(paged_attention) K(resume_convolution) K(resume_delta_rule)
