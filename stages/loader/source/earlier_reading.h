/* Whether a run from loader.source that the first release started may resume. Its rows have no fingerprint, and some
 * records give other tokens today. So the lines that it has used are read again both ways: as today, and as that
 * release read the plain forms of a record. Any other form counts as different. */
#pragma once

#include "source_steps.h"

/* `start` is that fact. Runs the command up to the cursor, or to its end after the first epoch, and leaves the source
 * at its first line. */
bool source_check_earlier_reading(source_steps *self, const json_t *start, const classified_ending *ending, error *err);
