/* Which checkpoint is the best, and which stay. */
#pragma once

#include "base/memory.h"

/* What a checkpoint's index says of its worth. */
typedef struct {
    int64_t step;
    bool is_read;      /* else its index could not be, and the rest is unknown */
    bool only_as_best; /* it was saved for no other reason */
    double valid_loss; /* NaN without one */
} standing;

/* Of a run's checkpoints, by rising step. It is kept from save to save, so that each index is read once however many
 * checkpoints stay. Ready when zeroed. */
typedef VECTOR(standing) standings;

/* Call it when the checkpoint of `saved_step` has been written. Keeps the newest `keep` (all if negative) and the best.
 * One that was saved only for being the best does not count toward `keep`, and goes once another is better. The very
 * newest always stays. */
void retention_prune(standings *known, const char *run_folder, int64_t saved_step, int64_t keep);

/* The checkpoint with the least validation loss, the earliest of equals; its step is -1 if none was evaluated. */
standing retention_best(const char *run_folder);
