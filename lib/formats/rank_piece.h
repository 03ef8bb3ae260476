/* The part of a tensor that one process holds under tensor parallelism. Of every `period` elements of the whole tensor,
 * in its file's order, the piece has `length` from `start` on, and keeps them end to end. That covers some rows, some
 * columns, and either of them in several ranges. A zeroed piece is the whole tensor. */
#pragma once

#include <stdint.h>

#include "base/portable.h"

typedef struct {
    int64_t period, start, length;
} rank_piece;

/* Where the piece's element `own` lies in the whole tensor. */
PORTABLE int64_t piece_index(const rank_piece *piece, int64_t own) {
    return piece->period ? own / piece->length * piece->period + piece->start + own % piece->length : own;
}

/* How many of the piece's elements lie before element `index` of the whole tensor. */
PORTABLE int64_t piece_before(const rank_piece *piece, int64_t index) {
    if (!piece->period)
        return index;
    const int64_t into = index % piece->period - piece->start;
    return index / piece->period * piece->length + (into < 0 ? 0 : into < piece->length ? into : piece->length);
}

/* How many of the piece's elements [own, end) follow each other in the whole tensor too, from the first on. */
PORTABLE int64_t piece_run(const rank_piece *piece, int64_t own, int64_t end) {
    const int64_t rest = piece->period ? piece->length - own % piece->length : end - own;
    return rest < end - own ? rest : end - own;
}

/* Goes over the piece's elements [first, end) in runs: `count` elements from `own` on, which start at piece_index. */
#define EACH_RUN(own, count, piece, first, end) \
    for (int64_t own = (first), count; own < (end) && (count = piece_run(piece, own, end)) > 0; own += count)
