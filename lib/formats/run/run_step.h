/* The weights that a command's --step means. */
#pragma once

#include "base/file.h"

/* `wanted` is a step's number, or `best`. Gives the run's checkpoint of that step, or else its final/ or best/. */
bool run_step_locate(const char *run, const char *wanted, file_path *out, error *err);
