/* The table of processes in `top`. */
#pragma once

#include "frame.h"
#include "roster.h"

/* Adds at most `most_rows` rows, with the columns that fit. `slow` names the process to point at, or is NULL. */
void top_stages_draw(frame *out, const roster *now, const char *slow, int most_rows);
