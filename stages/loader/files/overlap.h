/* Held-out records that are also in the training files. */
#pragma once

#include "stages/loader/order/parts.h"

/* Counts the records of `held_out` that have the token ids of a record of `training`. To bound its memory, it reads
 * the training tokens once for every four million held-out records. */
bool overlap_count(const corpus *held_out, const part_list *training, int64_t *count, error *err);
