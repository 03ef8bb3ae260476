/* Which angles a row of the rope kernel turns by, for every back end. */
#pragma once

#include "base/portable.h"
#include "compute/kernels.h"

/* A record is long if it has the position `short_tokens`. If the row where that would lie belongs to a later record, it
 * has a lower position. */
PORTABLE const float *rope_angles(const rope_args *args, int64_t row) {
    const int64_t position = args->positions[row], decisive = row + args->short_tokens - position;
    const bool is_long =
        args->long_table &&
        (args->lengths ? args->lengths[row] > args->short_tokens
                       : decisive <= row || (decisive < args->rows && args->positions[decisive] == args->short_tokens));
    return (is_long ? args->long_table : args->table) + position * args->width;
}
