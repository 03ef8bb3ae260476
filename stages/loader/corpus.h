/* A corpus: records of tokens, end to end, of which any stretch can be read at once. It is a file of the token cache,
 * or synthetic. */
#pragma once

#include "base/json.h"

typedef struct {
    int64_t start;        /* among the corpus's tokens */
    int64_t first_target; /* within the record; its length or more if it has none */
    int64_t file, line;
} corpus_record;

typedef struct token_cache token_cache;

typedef struct {
    int64_t tokens, records;
    uint64_t fingerprint; /* of the tokens, labels and record borders */
    bool has_id_records;  /* as opposed to text and shards alone */
    token_cache *cache;   /* NULL if synthetic */
    struct {
        uint64_t key;
        int64_t row_tokens, vocabulary;
    } synthetic;
} corpus;

/* `rows` records of `row_tokens` random ids. */
corpus corpus_synthetic(uint64_t key, int64_t rows, int64_t row_tokens, int64_t vocabulary);

/* `index` may be the number of records, for where the last one ends. */
corpus_record corpus_record_at(const corpus *self, int64_t index);
/* Where the record that holds this token ends. */
int64_t corpus_record_end(const corpus *self, int64_t token);

bool corpus_read(const corpus *self, int64_t first, int64_t count, int32_t *ids, int32_t *labels, error *err);
