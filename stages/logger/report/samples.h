/* The report's part on what the model answered to trainer.sample_prompts. */
#pragma once

#include "stages/logger/history/history.h"

void report_samples(buffer *out, const history *past);
/* The newest answers of several runs, prompt by prompt. */
void report_samples_compared(buffer *out, history *const *pasts, const char *const *names, size_t count);
