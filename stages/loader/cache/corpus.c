#include "corpus.h"

#include "base/hash.h"
#include "base/random.h"
#include "token_cache.h"

corpus corpus_synthetic(uint64_t key, int64_t rows, int64_t row_tokens, int64_t vocabulary) {
    return (corpus){rows * row_tokens, rows, hash_text(0, "synthetic"),
                    .synthetic = {key, row_tokens, .vocabulary = vocabulary}};
}

corpus corpus_listed(const corpus_record *records, int64_t count, uint64_t fingerprint) {
    return (corpus){count, count, fingerprint, .listed = records, .synthetic = {.row_tokens = 1, .vocabulary = 1}};
}

corpus_record corpus_record_at(const corpus *self, int64_t index) {
    if (index == self->records)
        return (corpus_record){.start = self->tokens};
    if (self->listed)
        return self->listed[index];
    if (self->cache)
        return token_cache_records(self->cache)[index];
    uint64_t classes = (uint64_t)self->synthetic.classes, key = random_mix(self->synthetic.key);
    return (corpus_record){index * self->synthetic.row_tokens, .first_target = 1,
                           .label = classes ? (int32_t)(random_bits(key, (uint64_t)index) % classes) + 1 : 0};
}

int64_t corpus_record_holding(const corpus *self, int64_t token) {
    int64_t low = 0, high = self->records; /* the first record that starts after the token */
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (corpus_record_at(self, middle).start > token)
            high = middle;
        else
            low = middle + 1;
    }
    return low - 1;
}

bool corpus_read(const corpus *self, int64_t first, int64_t count, int32_t *ids, int32_t *labels, error *err) {
    CHECK(first >= 0 && first + count <= self->tokens);
    if (self->cache)
        return token_cache_read(self->cache, first, count, ids, labels, err);
    for (int64_t i = 0; i < count; i++)
        ids[i] = labels[i] =
            (int32_t)(random_bits(self->synthetic.key, (uint64_t)(first + i)) % (uint64_t)self->synthetic.vocabulary);
    return true;
}
