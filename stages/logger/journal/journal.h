/* metrics.jsonl: one record a line, written as it happens, and each once however often the logger is killed. Before it
 * writes a line, it leaves a note with the supervisor from which a successor can tell whether that happened. */
#pragma once

#include "base/file.h"
#include "rollback.h"
#include "wire/stage.h"

typedef struct {
    stage *stage;
    file_path path;
    int descriptor;
    int64_t bytes;
    int64_t highest_step; /* no line has a greater rollback_step_of */
    json_t *written;      /* by source: the `incarnation`, `sequence` and `once` of its last record */
    bool torn;            /* a write failed, and may have left part of a line */
    bool spoiled;         /* a sync failed, so only a new copy can be trusted */
} journal;

/* The source of the supervisor's own records, whose numbers go on across rollbacks. */
#define SUPERVISOR_SOURCE "the supervisor"

/* For a zeroed journal, or one that failed to open. Cuts a torn last line. Unless it carries on from a predecessor, it
 * also rolls the file back. */
bool journal_open(journal *self, stage *owner, rollback to, error *err);

/* Whether the source's records are written up to the `incarnation` and `sequence` of `place`. */
bool journal_has(const journal *self, const char *source, const json_t *place);
/* Writes an `event` message's record, unless it came before; *fresh says which. After a failure it may be tried again.
 */
bool journal_append(journal *self, const char *source, const json_t *event, bool *fresh, error *err);
bool journal_sync(journal *self, error *err);
