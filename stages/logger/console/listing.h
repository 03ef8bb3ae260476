/* Records as `run` and `tail` show them on a terminal: steps in aligned columns under a header, and the other records
 * between them, broken between words. No row is wider than the frame. */
#pragma once

#include "step_table.h"

/* Ready when zeroed. */
typedef struct {
    step_table steps;
    int rows_since_header; /* that stay on the screen */
    int rows_since_step;
} listing;

/* A header comes first whenever the last one is outdated or out of sight. A `live` row is one that will be overwritten.
 */
void listing_put_step(listing *self, frame *out, const view *known, const step_line *line, bool live);
/* For any record but a step. */
void listing_put_record(listing *self, frame *out, const view *known, const json_t *record);
