/* The hub's cache on disk, in huggingface_hub's layout:
 *
 *     models--OWNER--NAME/refs/REVISION            its commit
 *                         blobs/HASH               a file's content; HASH.incomplete while it arrives
 *                         snapshots/COMMIT/PATH    a relative link to the blob
 *                         trees/COMMIT.json        huggingface_hub's listing, which is only read here
 *                         .no_exist/COMMIT/PATH    its note that the repository has no such file
 *                         .gradpipe/COMMIT.json    ours, in the same form
 *     .locks/models--OWNER--NAME/HASH.lock
 *
 * Ours lies apart because huggingface_hub, offline, refuses a snapshot that lacks any file of a listing in trees/.
 * Paths and hashes must have been judged. A cache that holds what is wanted may be read-only. */
#pragma once

#include "hub/api.h"

file_path hub_cache_folder(const hub_snapshot *snapshot);
file_path hub_cache_blob(const hub_snapshot *snapshot, const char *hash);
file_path hub_cache_lock(const hub_snapshot *snapshot, const char *hash);

/* Fills in the commit that the revision had when it was last fetched, if there is one. */
bool hub_cache_read_revision(hub_snapshot *snapshot);
void hub_cache_write_revision(const hub_snapshot *snapshot);

/* Or NULL. */
json_t *hub_cache_read_listing(const hub_snapshot *snapshot);
void hub_cache_write_listing(const hub_snapshot *snapshot, const json_t *listing);
/* A listing, with sizes alone, of the files that happen to be here. */
json_t *hub_cache_list_present(const hub_snapshot *snapshot);

/* Whether the file is not in the snapshot, and nothing in the cache says that the repository has none. */
bool hub_cache_may_lack(const char *snapshot_folder, const char *path);

/* Whether the file is in the snapshot, with that size. */
bool hub_cache_has(const hub_snapshot *snapshot, const char *path, int64_t bytes);
/* Puts a blob into the snapshot. */
bool hub_cache_link(const hub_snapshot *snapshot, const char *path, const char *hash, error *err);
