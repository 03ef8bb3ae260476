/* Which checkpoints stay. */
#pragma once

#include <stdint.h>

/* Keeps the newest `keep` (all if negative) and the best by validation loss. One that was saved only for being the
 * best does not count toward `keep`, and goes once another is better. The very newest always stays. */
void retention_prune(const char *run_folder, int64_t keep);
