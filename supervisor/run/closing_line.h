/* The last line of a run that has finished: where its model is, and whether another step validated better. */
#pragma once

#include "base/text.h"

void closing_line_print(const char *folder, int64_t step, bool was_finished);
