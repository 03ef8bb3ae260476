/* The pipeline in the report: its graph, and a table of its stages. */
#pragma once

#include "blueprint.h"
#include "history.h"
#include "roster.h"

/* Appends nothing for a run that has no manifest yet. */
void report_graph(buffer *out, const blueprint *plan, const roster *now, const history *past);
