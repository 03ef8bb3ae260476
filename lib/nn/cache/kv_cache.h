/* The KV cache: the pages and states of cache_plan.h, for many texts at once.
 *
 * Texts with a common start share its full pages, which are never written again. A text gives back the pages that have
 * left their pool's window. A pass goes like this:
 *
 *     kv_cache_reserve for each text;  kv_cache_load;  the model's blocks;  kv_cache_advance for each text
 *
 * Lengths count positions, so a tuned prompt's rows are in them. */
#pragma once

#include "nn/cache/cache_plan.h"
#include "nn/tape/ragged.h"

/* Zeroed, it is empty. */
typedef struct {
    int64_t length;
    VECTOR(int32_t) pages[MOST_POOLS]; /* -1 for one that was given back */
    bool has_state;
    int32_t state;
} cached_text;

typedef struct {
    int64_t texts, positions; /* how many to make room for, and the length of each */
    int64_t pass_tokens;
    int64_t most_bytes; /* which it passes only to hold one text of that length */
} kv_cache_sizes;

/* The plan must outlive it. */
kv_cache *kv_cache_new(const cache_plan *plan, device *on, kv_cache_sizes sizes);
void kv_cache_free(kv_cache *self);

/* Whether what is free would do for one more text, while `readers` take `tokens` in all, and `growers` a page each. */
typedef struct {
    int64_t readers, tokens, growers;
} cache_demand;
bool kv_cache_has_room(const kv_cache *self, cache_demand demand);

/* Makes room for the text to reach `length`. If there is too little, nothing changes. */
bool kv_cache_reserve(kv_cache *self, cached_text *text, int64_t length);
/* After the pass that took it there. */
void kv_cache_advance(kv_cache *self, cached_text *text, int64_t length);
/* Leaves it empty. */
void kv_cache_release(kv_cache *self, cached_text *text);

/* Whether every text can be forked at every earlier length. A state cannot go back, and a window forgets. */
bool kv_cache_rewinds(const kv_cache *self);
bool kv_cache_can_fork(const kv_cache *self, const cached_text *text, int64_t length);
/* Makes the empty text `out` the first `length` positions of `text`, if there is room for what must be copied. */
bool kv_cache_fork(kv_cache *self, const cached_text *text, int64_t length, cached_text *out);

/* Loads the pass into `rows`, where the ops will find the cache. Piece i goes on from the end of texts[i]. */
void kv_cache_load(kv_cache *self, ragged_batch *rows, const text_piece *pieces, const cached_text *const *texts,
                   int64_t count);

/* ---- For the ops, about the pass that is loaded ---- */

resumed_records kv_cache_records(const kv_cache *self);
kv_pages kv_cache_pages(const kv_cache *self, page_part part);
record_states kv_cache_states(const kv_cache *self, int64_t offset);
/* [tokens]: the `whole_length` of each one's piece. */
const int32_t *kv_cache_whole_lengths(const kv_cache *self);
