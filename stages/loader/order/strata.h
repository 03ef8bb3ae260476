/* Draws a split in which each stratum, such as a class, keeps its share. */
#pragma once

#include "wire/batch.h"

/* Gives each of `count` records a data_split, in a new array. `strata` has each record's, below `stratum_count`, and
 * `sizes` the records of each split, which add up to `count`. A stratum keeps a training record if the sizes allow it.
 * The result follows from `key` and from which records share a stratum, and not from the strata's numbers. */
uint8_t *strata_draw(const int32_t *strata, int64_t count, int32_t stratum_count, const int64_t sizes[SPLIT_COUNT],
                     uint64_t key);
