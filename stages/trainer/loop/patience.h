/* Early stopping, by trainer.patience. The count is in the state table, and follows from validation losses that all
 * ranks share. So all ranks run out of patience at one step, which no kill or resume can move. */
#pragma once

#include "stages/trainer/trainer.h"

/* Refuses a patience that this run could not keep. Call it once eval_every is resolved. */
bool patience_check(const trainer *t, error *err);

/* Counts this step's validation, if that is owed and has been made. It counts also while the key is unset. */
void patience_count_validation(run_state *run);
bool patience_has_run_out(const trainer *t);
/* Why the run ends, in words. */
file_path patience_describe(const run_state *run);
