/* The pipeline in the report: its graph, and a table of its stages. */
#pragma once

#include "stages/logger/history/blueprint.h"
#include "stages/logger/history/history.h"
#include "stages/logger/history/roster.h"

/* Appends nothing for a run that has no manifest yet. */
void report_graph(buffer *out, const blueprint *plan, const roster *now, const history *past);
