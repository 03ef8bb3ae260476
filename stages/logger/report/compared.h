/* The report on several runs: their results by the keys that differ, and their curves overlaid. */
#pragma once

#include "base/text.h"

/* Appends the whole page. */
bool report_compared(buffer *out, const text_list *folders, error *err);
