/* The table of processes in `top`, and the tables that they report. */
#pragma once

#include "base/system/frame.h"
#include "stages/logger/history/run_status.h"

/* Adds at most `most_rows` rows, with the columns that fit. `slow` names the process to point at, or is NULL. */
void top_stages_draw(frame *out, const run_status *now, const char *slow, int most_rows);

/* The rows that the stages' own tables would take; and at most `most_rows` of them. */
int top_tables_height(const run_status *now);
void top_tables_draw(frame *out, const run_status *now, int most_rows);
