/* metrics.jsonl: one record a line, written as it happens. */
#pragma once

#include "base/file.h"
#include "base/json.h"

typedef struct {
    file_path path;
    int descriptor;
} journal;

/* Cuts a torn last line and drops, in one step, the records of steps after `kept_step`, which are about to be done
 * again; -1 drops those of step 0 too. */
bool journal_open(journal *self, const char *run_folder, int64_t kept_step, error *err);
bool journal_append(journal *self, const json_t *record, error *err);
bool journal_sync(journal *self, error *err);
