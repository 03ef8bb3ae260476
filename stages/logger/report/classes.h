/* The report's part on a classifier: its scores by step, and the last evaluation of each split class by class. */
#pragma once

#include "stages/logger/history/history.h"

/* Appends nothing for a language model. */
void report_classes(buffer *out, const history *past);
