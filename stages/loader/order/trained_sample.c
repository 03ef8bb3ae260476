#include "trained_sample.h"

#include "overlap.h"

enum { MOST_RECORDS = 32, DIGITS = 8 };

typedef struct {
    char text[DIGITS + 1];
} short_hash;

static short_hash shortened(uint64_t hash) {
    short_hash out;
    snprintf(out.text, sizeof out.text, "%08" PRIx32, (uint32_t)hash);
    return out;
}

/* Its place in the sample, or -1. */
static int find(const char *sample, size_t count, short_hash hash) {
    for (size_t at = 0; at < count; at++)
        if (memcmp(sample + at * DIGITS, hash.text, DIGITS) == 0)
            return (int)at;
    return -1;
}

bool trained_sample_take(const split_rows *training, char **sample, error *err) {
    const int64_t count = MIN(training->count, (int64_t)MOST_RECORDS);
    buffer text = {0};
    bool ok = true;
    for (int64_t i = 0; ok && i < count; i++) {
        const int64_t row = training->count / count * i + training->count % count * i / count;
        const part_rows *holder = split_rows_holder(training, row);
        uint64_t hash = 0;
        if (!corpus_is_synthetic(&holder->part->input.corpus))
            ok = overlap_hash_record(holder->part, row_set_first_record(&holder->set, row - holder->first_row), &hash,
                                     NULL, err);
        if (hash && find(text.items, text.count / DIGITS, shortened(hash)) < 0)
            buffer_print(&text, "%s", shortened(hash).text);
    }
    *sample = text.items;
    return ok;
}

bool trained_sample_is_among(const char *sample, const part_list *parts, bool *is_among, error *err) {
    const size_t count = MIN(sample ? strlen(sample) / DIGITS : 0, (size_t)MOST_RECORDS);
    bool is_found[MOST_RECORDS] = {false};
    size_t found = 0;
    *is_among = false;
    EACH (part, parts) {
        const int64_t entries = count && !corpus_is_synthetic(&part->input.corpus) ? part->input.corpus.records : 0;
        for (int64_t index = 0; index < entries && !*is_among;) {
            uint64_t hash;
            if (!overlap_hash_record(part, index, &hash, &index, err))
                return false;
            const int at = hash ? find(sample, count, shortened(hash)) : -1;
            if (at >= 0 && !is_found[at]) {
                is_found[at] = true;
                *is_among = 10 * ++found >= count;
            }
        }
    }
    return true;
}
