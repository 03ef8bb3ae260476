#include "overlap.h"

#include "base/hash.h"
#include "base/pulse.h"

enum { RECORDS_A_PASS = 1 << 22, LENGTH_SLOTS = 1 << 16, TOKENS_A_READ = 4096 };

typedef struct {
    XXH128_hash_t hash; /* first, so that XXH128_cmp orders these */
    int64_t uncounted;  /* held-out records that have it */
} distinct_record;

static int64_t record_length(const corpus *data, int64_t index) {
    return corpus_record_at(data, index + 1).start - corpus_record_at(data, index).start;
}

static bool hash_record(const corpus *data, int64_t index, XXH128_hash_t *hash, error *err) {
    const int64_t end = corpus_record_at(data, index + 1).start;
    int32_t ids[TOKENS_A_READ], labels[TOKENS_A_READ];
    XXH128_hash_t chain[2] = {0};
    for (int64_t at = corpus_record_at(data, index).start; at < end; at += TOKENS_A_READ) {
        const int64_t count = MIN(end - at, TOKENS_A_READ);
        if (!corpus_read(data, at, count, ids, labels, err))
            return false;
        chain[1] = XXH3_128bits(ids, (size_t)count * sizeof *ids);
        chain[0] = XXH3_128bits(chain, sizeof chain);
        pulse();
    }
    *hash = chain[0];
    return true;
}

/* Sorts the records, and returns how many are left. */
static size_t merge_equal(distinct_record *records, size_t count) {
    qsort(records, count, sizeof *records, XXH128_cmp);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (kept && XXH128_isEqual(records[kept - 1].hash, records[i].hash))
            records[kept - 1].uncounted++;
        else
            records[kept++] = records[i];
    return kept;
}

/* A training record is read only if a held-out one may have its length. */
static bool count_pass(const corpus *held_out, int64_t first, const part_list *training, int64_t *count, error *err) {
    size_t size = (size_t)MIN(held_out->records - first, RECORDS_A_PASS);
    distinct_record *records = NEW_ARRAY(distinct_record, size);
    bool has_length[LENGTH_SLOTS] = {0}, ok = true;
    for (size_t i = 0; ok && i < size; i++) {
        has_length[record_length(held_out, first + (int64_t)i) % LENGTH_SLOTS] = true;
        records[i].uncounted = 1;
        ok = hash_record(held_out, first + (int64_t)i, &records[i].hash, err);
    }
    size = merge_equal(records, size);
    EACH (part, training) {
        const corpus *data = &part->input.corpus;
        for (int64_t index = 0; ok && data->cache && index < data->records; index++) {
            if (index % (1 << 16) == 0)
                pulse();
            XXH128_hash_t hash;
            if (!has_length[record_length(data, index) % LENGTH_SLOTS] || !(ok = hash_record(data, index, &hash, err)))
                continue;
            distinct_record *found = bsearch(&hash, records, size, sizeof *records, XXH128_cmp);
            if (found) {
                *count += found->uncounted;
                found->uncounted = 0;
            }
        }
    }
    free(records);
    return ok;
}

bool overlap_count(const corpus *held_out, const part_list *training, int64_t *count, error *err) {
    *count = 0;
    for (int64_t first = 0; held_out->cache && first < held_out->records; first += RECORDS_A_PASS)
        if (!count_pass(held_out, first, training, count, err))
            return false;
    return true;
}
