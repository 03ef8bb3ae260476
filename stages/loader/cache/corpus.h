/* A corpus: records of tokens, end to end, of which any stretch can be read at once. It is a file of the token cache,
 * or synthetic; or a list of images, each of which stands as one token. */
#pragma once

#include "base/json.h"

typedef struct {
    int64_t start;        /* among the corpus's tokens */
    int32_t first_target; /* within the record; its length or more if it has none */
    int32_t earlier_rows; /* a chat may be several records, which a split must keep together */
    int64_t line;         /* 0 for a text file or a shard */
    int32_t file;
    int32_t label; /* from 1, in the order in which the labels first appear; 0 if it has none */
} corpus_record;

typedef struct token_cache token_cache;

typedef struct {
    int64_t tokens, records;
    uint64_t fingerprint;   /* of the tokens, both kinds of label and the record borders */
    bool has_whole_records; /* token ids or chats, as opposed to text and shards, which may be cut anywhere */
    token_cache *cache;     /* NULL if synthetic or listed */
    const corpus_record *listed;
    struct {
        uint64_t key;
        int64_t row_tokens, vocabulary;
        int64_t classes; /* 0 unless the records have labels */
    } synthetic;
} corpus;

/* `rows` records of `row_tokens` random ids. */
corpus corpus_synthetic(uint64_t key, int64_t rows, int64_t row_tokens, int64_t vocabulary);

/* Records of one token, which is 0. They are borrowed. */
corpus corpus_listed(const corpus_record *records, int64_t count, uint64_t fingerprint);

static inline bool corpus_is_synthetic(const corpus *self) {
    return !self->cache && !self->listed;
}

/* `index` may be the number of records, for where the last one ends. */
corpus_record corpus_record_at(const corpus *self, int64_t index);
/* The index of the record that holds this token. */
int64_t corpus_record_holding(const corpus *self, int64_t token);

bool corpus_read(const corpus *self, int64_t first, int64_t count, int32_t *ids, int32_t *labels, error *err);
