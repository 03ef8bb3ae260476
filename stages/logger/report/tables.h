/* The report's tables of what happened: restarts, swaps, spikes, warnings, checkpoints and the like. */
#pragma once

#include "stages/logger/history/history.h"

/* Appends nothing if nothing has happened. */
void report_tables(buffer *out, const history *past);
