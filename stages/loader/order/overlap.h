/* Finds the training records that are also held out. Two records are the same if they have the same token ids, whatever
 * their labels, and two images if they have the same bytes. A record of one token holds nothing to learn, as with the
 * delimiter that opens a shard, so it is never compared unless it has a class. */
#pragma once

#include "base/hash.h"
#include "parts.h"
#include "wire/stage.h"

typedef struct {
    XXH128_hash_t hash; /* first, so that XXH128_cmp orders these */
    bool is_trained;
} distinct_record;

/* Held-out records, for a stream of training records to be looked up in. Ready when zeroed. */
typedef VECTOR(distinct_record) record_set;

bool record_set_add(record_set *self, const part_list *parts, error *err);
bool record_set_has(const record_set *self, const int32_t *ids, size_t count);
/* Whether these are the ids of the part's first record. */
bool overlap_is_first_record(const data_part *part, const int32_t *ids, size_t count, bool *is_first, error *err);

/* Of the record that has the corpus's entry `index`; 0 if it is never compared, or is a whole book, which would take
 * long to read. `next`, unless NULL, gets the entry after that record. */
bool overlap_hash_record(const data_part *part, int64_t index, uint64_t *hash, int64_t *next, error *err);

typedef struct {
    int64_t training_records;
    int64_t shared_records; /* training records that are held out too */
    int64_t only_held_out;  /* 0 if every held-out record is a training record */
} overlap_counts;

typedef struct {
    overlap_counts counts;
    buffer marks; /* empty if none is shared; else overlap_mark_bytes for each training part, with a bit for each shared
                     entry of its corpus */
} overlap;

static inline size_t overlap_mark_bytes(const data_part *part) {
    return corpus_is_synthetic(&part->input.corpus) ? 0 : (size_t)divide_up(part->input.corpus.records, 8);
}

/* To bound its memory, it reads the training tokens once for every four million held-out records. The answer for a
 * large corpus is kept in the cache, so that a restart reads no token. The caller frees the marks. */
bool overlap_find(stage *owner, const char *cache_folder, const part_list *training, const part_list *held_out,
                  overlap *out, error *err);
