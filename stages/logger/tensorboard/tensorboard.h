/* RUN/tensorboard/: a view of metrics.jsonl for TensorBoard. A start trusts the last event file only as far as a
 * bookmark vouches for it, and makes the rest anew from the records. So each step stands once, whatever a crash or a
 * rollback did.
 */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "stages/logger/journal/bookmarks.h"
#include "stages/logger/journal/follower.h"

typedef struct {
    file_path path;
    int descriptor;
    buffer unwritten;
    follower earlier;
    bool behind; /* `earlier` has more; it will also bring whatever is appended meanwhile */
} tensorboard;

/* Call it once the journal has been rolled back. */
bool tensorboard_open(tensorboard *self, const char *run_folder, error *err);
/* Takes in some more of a long run's records, for a few milliseconds. */
bool tensorboard_catch_up(tensorboard *self, error *err);
bool tensorboard_append(tensorboard *self, const json_t *record, error *err);
/* For a bookmark: syncs the file, which shows all records so far. While it is behind, `synced` is none. */
bool tensorboard_sync(tensorboard *self, file_prefix *synced, error *err);
