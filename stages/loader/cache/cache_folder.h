/* The folder of the token cache: where it is, who may read it, and which entries go when it is full.
 *
 * An entry is a file KEY.tokens, KEY.rows, KEY.overlap, KEY.hash or KEY.images, and only its owner may read it, since
 * tokens are the data in another spelling. A process holds the entries that it uses, and a held entry is never removed.
 */
#pragma once

#include <time.h>

#include "base/file.h"

#define CACHE_USUAL_LIMIT "50G"

enum { CACHE_ENTRY_MODE = 0600 };

/* `typed` is loader.cache, or NULL. */
file_path cache_folder_path(const char *typed);
/* Makes the folder if it is absent. One that the user did not name must be the user's own, and is made private. */
bool cache_folder_prepare(const char *typed, error *err);

/* The key takes in the user, so that those who share a folder do not meet each other's entries. */
file_path cache_entry_path(const char *folder, uint64_t key, const char *ending);
/* Holds the entry for as long as this process lives. False if it is absent, or another user's. */
bool cache_entry_hold(const char *path);
/* Puts the entry last in the order of removal. This changes its stamp. */
void cache_entry_touch(const char *path);

typedef struct {
    const void *bytes;
    size_t size;
} cache_bytes;

/* Writes the pieces as one entry, in one step, and holds it. It is not synced, so it should carry a hash. */
bool cache_entry_write(const char *path, const cache_bytes *pieces, size_t count);
/* The same for a small entry, to which these add the hash and check it. Reading holds and touches the entry. */
bool cache_entry_keep(const char *path, const void *bytes, size_t size);
bool cache_entry_read(const char *path, buffer *out);

typedef struct {
    char name[64];
    int64_t bytes;
    struct timespec used;
    bool is_held;
} cache_entry;

typedef VECTOR(cache_entry) cache_listing;

/* This user's entries and unfinished drafts, least recently used first. No other file in the folder is ever touched. */
cache_listing cache_folder_list(const char *folder);
/* Removes entries in that order until the rest fits in `limit_bytes` or is held. Returns the bytes that it freed. */
int64_t cache_folder_trim(const char *folder, int64_t limit_bytes);
