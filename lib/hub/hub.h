/* Models, tokenizers and data files from the Hugging Face hub, kept in the cache that huggingface_hub uses.
 * docs/hub.md gives the rules for users. The other headers in this folder are this module's parts.
 *
 * A process settles a repository's commit once, and every file then comes from that commit. Any number of processes
 * may fetch the same files at once, and may be killed at any moment; within one, call from one thread only.
 * What trying again cannot mend (no such repository, no access, offline) is ERR_INPUT; the network is ERR_SYSTEM. */
#pragma once

#include "base/file.h"
#include "base/json.h"

struct stage;

/* A stage calls this before anything below. Progress and warnings then go to the supervisor, not to standard error,
 * and the run keeps to the commits that it started with. */
void hub_join(struct stage *owner);
/* Keeps to the commits in another run's pins, for repositories not yet used. */
void hub_add_pins(json_t *pins);

/* Whether `typed` is hf://..., or is OWNER/NAME[@REVISION] and cannot be meant as a path: it does not exist, nor does
 * a folder OWNER, and it does not end like a file. It asks nobody. */
bool hub_is_meant(const char *typed);

typedef enum {
    HUB_TOKENIZER, /* tokenizer.json and the small files around it */
    HUB_CONFIG,    /* those that there are, and the model's or the adapter's config */
    HUB_WEIGHTS,   /* and its safetensors */
} hub_extent;

/* Gives the folder that holds those files of the repository `typed`. It may hold others too. */
bool hub_fetch_folder(const char *typed, hub_extent extent, file_path *out, error *err);

/* Whether the folder is a repository's snapshot in a hub cache. */
bool hub_is_snapshot(const char *folder);
/* Before going on without a file: refuses a snapshot that may only not have fetched it. Any other folder passes. */
bool hub_check_complete(const char *folder, const char *name, error *err);

/* Whether a source of data is the hub's: it starts with hf://. */
bool hub_is_address(const char *typed);
/* Appends, in byte order, the paths in `folder` that the files of hf://datasets/OWNER/NAME[@REVISION]/GLOB have once
 * they are fetched. `glob` borrows from `typed`, and reads as a local one does. Finding nothing is an error, and so is
 * not knowing whether the hub has more. */
bool hub_list_data(const char *typed, file_path *folder, const char **glob, text_list *paths, error *err);
/* Fetches some of the paths that were listed for `typed`. */
bool hub_fetch_data(const char *typed, const text_list *paths, error *err);
