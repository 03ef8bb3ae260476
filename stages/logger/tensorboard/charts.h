/* What TensorBoard shows of a record, and under which tags. docs/formats.md lists them. */
#pragma once

#include "base/json.h"

/* Adds to a summary (event_file.h); for some records, nothing. */
void charts_add(buffer *summary, const json_t *record);
/* The keys of the run's run.pipe, for the tab HParams. */
void charts_add_settings(buffer *summary, const char *run_folder, double time);
