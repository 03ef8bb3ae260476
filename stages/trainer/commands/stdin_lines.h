/* Standard input as `generate` and `predict` read it: one request on each line. */
#pragma once

#include "base/error.h"

typedef bool line_answerer(const char *text, size_t size, error *err);

/* Hands each line of standard input to `answer`, without its ending, and counts them. `before_waiting`, unless NULL, is
 * called when the next line has not come yet: its writer may want the answers so far. */
bool stdin_each_line(line_answerer *answer, bool (*before_waiting)(error *err), int64_t *count, error *err);
/* For when `instead` takes the place of standard input: refuses a file there that nobody has begun to read. A pipe, or
 * a file that is partly read, may belong to a script's loop, and is left alone. */
bool stdin_refuse_file(const char *instead, error *err);
