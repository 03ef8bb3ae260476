/* The keys that a reader of a report looks for first. */
#pragma once

#include "base/text.h"
#include "formats/run/run_manifest.h"

/* Leaves out those whose full names are in `differing`, which may be NULL. */
void report_settings(buffer *out, const char *title, const run_manifest *plan, const text_list *differing);
