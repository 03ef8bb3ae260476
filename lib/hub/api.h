/* The questions that the hub answers, and what its refusals mean.
 *
 * A listing maps each path of a commit to `size`, `blob_id` (git's SHA-1) and, for a large file, `lfs_sha256`, as
 * huggingface_hub's trees/ do. Nothing in one has been judged. */
#pragma once

#include "base/json.h"
#include "hub/http.h"
#include "hub/name.h"

/* One state of a repository. */
typedef struct {
    hub_name name;
    char commit[HUB_COMMIT_DIGITS + 1];
} hub_snapshot;

/* Fills in the commit that the name's revision has now. Unless `insists`, it asks only once. */
bool hub_api_resolve(hub_snapshot *snapshot, bool insists, error *err);
bool hub_api_list(const hub_snapshot *snapshot, bool insists, json_t **listing, error *err);

/* The hash that names and verifies a listing's entry; NULL if it has none, as the hub hides them from whoever may not
 * read a gated repository. */
const char *hub_entry_hash(const json_t *entry);

/* Makes `request` for one file; its `url` is not read. */
bool hub_api_get_file(const hub_snapshot *snapshot, const char *path, hub_request request, hub_reply *reply,
                      error *err);
