/* A checkpoint folder: safetensors files, the model's config and tokenizer, and index.json, which holds the scalar
 * state, says where each tensor lies, and has a hash of every file and of itself. docs/formats.md describes it. */
#pragma once

#include "base/file.h"
#include "base/json.h"

enum { CHECKPOINT_VERSION = 1 };

bool checkpoint_is(const char *folder);

/* Adds the format's name and version, and the index's own hash. */
bool checkpoint_write_index(const char *folder, json_t *index, error *err);
/* Checks the index alone. */
bool checkpoint_read_index(const char *folder, json_t **index, error *err);
/* Whether the folder was written by a later release: not damaged, but not to be touched. */
bool checkpoint_is_newer(const char *folder);
/* Checks every file against the index. */
bool checkpoint_verify(const char *folder, const json_t *index, error *err);

/* The value of an entry in the index's `files`. */
json_t *checkpoint_file_entry(int64_t bytes, uint64_t hash);
