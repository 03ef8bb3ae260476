/* One pass over the lines of a run's metrics.jsonl. */
#pragma once

#include "base/error.h"

/* The line ends in a line end and a NUL. Returns whether to go on. */
typedef bool record_line_visitor(const char *line, size_t size, void *context);

/* A last line that is still being written is passed over. A run without the file has no lines, which is no failure. */
bool run_records_each(const char *folder, record_line_visitor *visit, void *context, error *err);
