/* RUN/tensorboard/: a view of metrics.jsonl for TensorBoard. Every start makes it anew from that file, so whatever a
 * crash or a rollback did, each step stands once, and nothing here needs to be synced. */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "follower.h"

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
