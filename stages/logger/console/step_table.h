/* Steps as rows of aligned columns. It has a column for each figure that any step so far has had, and shows the most
 * useful ones that fit. */
#pragma once

#include "stages/logger/history/step_line.h"
#include "view.h"

enum { STEP_TABLE_COLUMNS = 32, STEP_TABLE_GAP = 2 };

typedef struct {
    char *title; /* printable */
    int width;   /* 0 until a step has had the figure */
    bool is_shown;
    figure cell;
} step_column;

/* Ready when zeroed. */
typedef struct {
    bool has_bar; /* the caller sets it to leave room for a progress bar */
    step_column columns[STEP_TABLE_COLUMNS];
} step_table;

/* Makes this step the present row. Returns whether the columns have changed, so that a new header is due. */
bool step_table_take(step_table *self, const step_line *line, const view *known, int columns);
void step_table_put_header(const step_table *self, frame *out);
/* Only a `live` row shows the bar. */
void step_table_put_row(const step_table *self, frame *out, bool live);

/* For other records, which line up with these two columns. They need a table that has rows. */
void step_table_put_step(const step_table *self, frame *out, int64_t step, const view *known);
void step_table_put_loss(const step_table *self, frame *out, ink colour, double loss);
bool step_table_has_rows(const step_table *self);
