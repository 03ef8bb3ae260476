/* A checkpoint folder: safetensors files, the model's config and tokenizer, and index.json, which holds the scalar
 * state, says where each tensor lies, and has a hash of every file and of itself. docs/formats.md describes it. */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "formats/rank_piece.h"

/* The latest. An index has the least version that can describe it: 2 only if a tensor has `pieces`. */
enum { CHECKPOINT_VERSION = 2 };

/* The file of one trainer's part of the state, by its number among those of all hosts. */
#define CHECKPOINT_SHARD "shard-%05d.safetensors"

bool checkpoint_is(const char *folder);

/* Adds the format's name and version, and the index's own hash. */
bool checkpoint_write_index(const char *folder, json_t *index, error *err);
/* Checks the index alone. */
bool checkpoint_read_index(const char *folder, json_t **index, error *err);
/* Whether the folder was written by a later release: not damaged, but not to be touched. */
bool checkpoint_is_newer(const char *folder);
/* Checks every file against the index. */
bool checkpoint_verify(const char *folder, const json_t *index, error *err);

/* A piece as messages and the index have it: three numbers, or seven if it has sections. A whole tensor is NULL. */
json_t *checkpoint_piece_json(const rank_piece *piece);
/* Leaves `piece` as it is if `figures` is NULL. It checks only their form. */
bool checkpoint_piece_read(const json_t *figures, rank_piece *piece);

/* What one file holds of a tensor: `count` elements of the piece, from its element `first` on. */
typedef struct {
    rank_piece piece;
    int64_t first, count;
    const char *file;
} checkpoint_part;

/* Whether the parts, whose figures may be any, hold each of a tensor's `elements` once. It sorts them. */
bool checkpoint_parts_tile(checkpoint_part *parts, size_t count, int64_t elements);

/* Says in a tensor's `entry` of the index where it lies, given its `parts` in any order: each has `file`, `first`,
 * `count` and perhaps `piece`, as in a shard's snapshot. False unless they hold each element once. */
bool checkpoint_place_parts(json_t *index, json_t *entry, const json_t *parts);

/* The value of an entry in the index's `files`. */
json_t *checkpoint_file_entry(int64_t bytes, uint64_t hash);
