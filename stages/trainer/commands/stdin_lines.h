/* Standard input as `generate` and `predict` read it: one request on each line. */
#pragma once

#include "base/error.h"

/* Hands each line of standard input to `answer`, without its ending, and counts them. */
bool stdin_each_line(bool (*answer)(const char *text, size_t size, error *err), int64_t *count, error *err);
/* For when `instead` takes the place of standard input: refuses a file there that nobody has begun to read. A pipe, or
 * a file that is partly read, may belong to a script's loop, and is left alone. */
bool stdin_refuse_file(const char *instead, error *err);
