/* The pipeline in the report: its graph, and a table of its stages. */
#pragma once

#include "formats/run/run_manifest.h"
#include "stages/logger/history/history.h"
#include "stages/logger/history/run_status.h"

/* Appends nothing for a run that has no manifest yet. */
void report_graph(buffer *out, const run_manifest *plan, const run_status *now, const history *past);
