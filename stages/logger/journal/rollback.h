/* Takes out of metrics.jsonl the records of steps that are about to be done again. The file is replaced in one step,
 * and only if something goes. */
#pragma once

#include "base/json.h"

typedef struct {
    int64_t kept_step; /* the records of later steps go; with -1, those of step 0 too */
    int64_t last_step; /* a `done` at this step goes, since it will be written anew */
} rollback;

/* The step by which a rollback judges the record; -1 for a kind that always stays. */
int64_t rollback_step_of(const json_t *record);

/* Also drops lines that are torn or are no JSON. It reads only what follows the newest bookmark before which nothing
 * would go. `highest_step` gets the greatest rollback_step_of that stays. */
bool rollback_apply(const char *run_folder, rollback to, int64_t *highest_step, error *err);
/* Replaces the file with a synced copy, and keeps every record. */
bool rollback_renew(const char *run_folder, error *err);
