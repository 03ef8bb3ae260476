/* The report's section on a mixture of experts: its load by step, and a map of it by layer and expert. */
#pragma once

#include "stages/logger/history/history.h"

/* Appends nothing for a dense model. */
void report_experts(buffer *out, const history *past);
