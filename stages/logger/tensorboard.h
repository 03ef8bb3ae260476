/* RUN/tensorboard/: a view of metrics.jsonl for TensorBoard. Every start makes it anew from that file, so whatever a
 * crash or a rollback did, each step stands once, and nothing here needs to be synced. */
#pragma once

#include "base/file.h"
#include "base/json.h"

typedef struct {
    file_path path;
    int descriptor;
    buffer unwritten;
} tensorboard;

/* Call it once the journal has been rolled back. */
bool tensorboard_open(tensorboard *self, const char *run_folder, error *err);
bool tensorboard_append(tensorboard *self, const json_t *record, error *err);
