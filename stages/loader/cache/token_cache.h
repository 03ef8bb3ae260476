/* One file of the token cache: LZ4 blocks of a fixed number of tokens, then tables of the blocks and of the records, so
 * that any token is one seek away. It can always be rebuilt from the data; docs/formats.md has the layout. */
#pragma once

#include "corpus.h"

/* Part of a cache file's key. Raise it when the layout, or the tokens that some file gives, change. */
enum { TOKEN_CACHE_VERSION = 5 };

/* False if the file is absent or not whole. `notes` are the builder's, and belong to the caller. The tables of a
 * file that `is_trusted` are not read to check them. */
bool token_cache_open(const char *path, bool is_trusted, corpus *out, json_t **notes);
void token_cache_close(token_cache *cache);

const corpus_record *token_cache_records(const token_cache *cache);
/* Writes the file anew, once a damaged block has been found and the file removed. */
typedef bool token_cache_mender(void *context, error *err);
void token_cache_mend_by(token_cache *cache, token_cache_mender *rebuild, void *context);
bool token_cache_read(token_cache *cache, int64_t first, int64_t count, int32_t *ids, int32_t *labels, error *err);

typedef struct token_cache_writer token_cache_writer;

/* Writes beside `path`. While another process builds the same file, this sets *out to NULL. */
bool token_cache_create(const char *path, token_cache_writer **out, error *err);
int64_t token_cache_written(const token_cache_writer *writer);
/* Records come in the order of their starts; one without tokens is dropped. */
void token_cache_add_record(token_cache_writer *writer, corpus_record record);
bool token_cache_add_tokens(token_cache_writer *writer, const int32_t *ids, const int32_t *labels, size_t count,
                            error *err);
/* Moves the file into place. */
bool token_cache_commit(token_cache_writer *writer, bool has_whole_records, const json_t *notes, error *err);
/* Removes whatever was not committed. */
void token_cache_writer_free(token_cache_writer *writer);
