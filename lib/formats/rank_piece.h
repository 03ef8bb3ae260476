/* The part of a tensor that one process holds under tensor parallelism. Of every `period` elements of the whole tensor,
 * in its file's order, the piece has `length` from `start` on, and keeps them end to end. That covers some rows, some
 * columns, and either of them in several ranges.
 *
 * A tensor of three unequal sections, such as fused queries, keys and values, is a single period. Its piece has that
 * run of the first section, and then a run of each `later` one. A zeroed piece is the whole tensor. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/portable.h"

enum { UNEQUAL_SECTIONS = 3 };

typedef struct {
    int64_t start, length;
} piece_span;

typedef struct {
    int64_t period, start, length;
    piece_span later[UNEQUAL_SECTIONS - 1]; /* or zeroed */
} rank_piece;

PORTABLE bool piece_has_sections(const rank_piece *piece) {
    return piece->later[0].length != 0;
}

/* The run in one of the unequal sections. */
PORTABLE piece_span piece_section(const rank_piece *piece, int section) {
    const piece_span first = {piece->start, piece->length};
    return section == 0 ? first : section == 1 ? piece->later[0] : piece->later[1];
}

/* What is left of a run from the piece's element `own` on, for a piece that is not the whole tensor. */
PORTABLE piece_span piece_rest(const rank_piece *piece, int64_t own) {
    piece_span run = piece_section(piece, 0);
    if (piece_has_sections(piece))
        for (int section = 1; section < UNEQUAL_SECTIONS && own >= run.length; section++)
            own -= run.length, run = piece_section(piece, section);
    else
        run.start += own / piece->length * piece->period, own %= piece->length;
    run.start += own, run.length -= own;
    return run;
}

/* Whether figures that came from outside describe a part of a tensor of `elements`. */
PORTABLE bool piece_is_within(const rank_piece *piece, int64_t elements) {
    const bool has_sections = piece_has_sections(piece);
    int64_t end = 0;
    for (int section = 0; section < (has_sections ? UNEQUAL_SECTIONS : 1); section++) {
        const piece_span run = piece_section(piece, section);
        if (run.start < end || run.length < 1 || run.length > piece->period || run.start > piece->period - run.length)
            return false;
        end = run.start + run.length;
    }
    return has_sections ? piece->period == elements
                        : !piece->later[0].start && !piece->later[1].start && !piece->later[1].length;
}

/* A power of two divides this if it divides all the piece's figures. */
PORTABLE int64_t piece_alignment(const rank_piece *piece) {
    int64_t bits = piece->period;
    for (int section = 0; section < UNEQUAL_SECTIONS; section++)
        bits |= piece_section(piece, section).start | piece_section(piece, section).length;
    return bits;
}

/* Where the piece's element `own` lies in the whole tensor. */
PORTABLE int64_t piece_index(const rank_piece *piece, int64_t own) {
    return piece->period ? piece_rest(piece, own).start : own;
}

/* How many of the piece's elements lie before element `index` of the whole tensor. */
PORTABLE int64_t piece_before(const rank_piece *piece, int64_t index) {
    if (!piece->period)
        return index;
    int64_t count = 0;
    for (int section = 0; section < UNEQUAL_SECTIONS; section++) {
        const piece_span run = piece_section(piece, section);
        const int64_t into = index % piece->period - run.start;
        count += index / piece->period * run.length + (into < 0 ? 0 : into < run.length ? into : run.length);
    }
    return count;
}

/* How many of the piece's elements [own, end) follow each other in the whole tensor too, from the first on. */
PORTABLE int64_t piece_run(const rank_piece *piece, int64_t own, int64_t end) {
    const int64_t rest = piece->period ? piece_rest(piece, own).length : end - own;
    return rest < end - own ? rest : end - own;
}

/* Goes over the piece's elements [first, end) in runs: `count` elements from `own` on, which start at piece_index. */
#define EACH_RUN(own, count, piece, first, end) \
    for (int64_t own = (first), count; own < (end) && (count = piece_run(piece, own, end)) > 0; own += count)
