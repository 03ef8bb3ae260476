/* Several runs side by side, for `status` and `report`: the keys in which they differ, and which did best. */
#pragma once

#include "base/file.h"
#include "base/text.h"
#include "formats/run/run_manifest.h"
#include "formats/run/run_results.h"

typedef struct {
    char *folder; /* as it was given */
    char *name;   /* as much of the end of its path as tells it from the others */
    char *state;
    run_manifest plan;
    run_results results;
} compared_run;

typedef struct {
    VECTOR(compared_run) runs; /* the best first */
    text_list keys;            /* full names, of those whose values differ */
    bool has_best;             /* false if no run has a loss */
    bool by_validation;        /* by the lowest validation loss; if no run has one, by the training loss */
    bool is_like_for_like;     /* as far as can be seen, all losses are of the same rows and tokens */
} comparison;

/* A folder that is named twice counts once. Free it also after a failure. */
bool comparison_read(comparison *self, const text_list *folders, error *err);
void comparison_free(comparison *self);

/* NULL if it is unset. */
const char *compared_value(const compared_run *self, const char *full_key);
/* The folder with the weights that the run is ranked by; empty if it has kept none. */
file_path compared_model(const compared_run *self);

/* A row for each run, in the form of status_table.h, with every cell as text. A key's column also has its full name as
 * `key`. A column that no run has a value for is left out, as are the states if all have finished. */
json_t *comparison_table(const comparison *self);
/* Sentences for people, not yet printable: by what the first run is the best, and why that may mislead (or NULL). */
file_path comparison_verdict(const comparison *self);
const char *comparison_caveat(const comparison *self);
