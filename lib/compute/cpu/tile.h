/* The register tile under matmul and attention: TILE_ROWS x TILE_COLUMNS sums, held in twelve vectors.
 * Its right operand comes in panels: [depth, TILE_COLUMNS], dense, padded with zeros. */
#pragma once

#include "base/memory.h"
#include "compute/cpu/vec.h"

/* With AVX-512's registers, 8 rows are no faster and 12 are slower. */
enum { TILE_ROWS = 6, TILE_COLUMNS = 2 * LANES };

typedef struct {
    vec sums[TILE_ROWS][2];
} tile;

#define EACH_TILE_ROW _Pragma("GCC unroll 6") for (int64_t row = 0; row < TILE_ROWS; row++)

/* Element (row, p) of the left operand is a[row * row_stride + p * depth_stride]. All TILE_ROWS rows are read. */
INLINE void tile_add_product(tile *t, bool pairs, const float *a, int64_t row_stride, int64_t depth_stride,
                             const float *b, int64_t b_stride, int64_t depth) {
#pragma GCC unroll 4
    for (int64_t p = 0; p < depth; p++, a += depth_stride, b += b_stride) {
        vec left = vec_load(b, LANES), right = vec_load(b + LANES, LANES);
        EACH_TILE_ROW {
            vec factor = vec_of(a[row * row_stride]);
            t->sums[row][0] = (pairs ? vec_fma_pairs : vec_fma)(factor, left, t->sums[row][0]);
            t->sums[row][1] = (pairs ? vec_fma_pairs : vec_fma)(factor, right, t->sums[row][1]);
        }
    }
}

INLINE tile tile_product_of(bool pairs, const float *a, int64_t row_stride, int64_t depth_stride, const float *panel,
                            int64_t depth) {
    tile t;
    EACH_TILE_ROW t.sums[row][0] = t.sums[row][1] = vec_of(0);
    tile_add_product(&t, pairs, a, row_stride, depth_stride, panel, TILE_COLUMNS, depth);
    return t;
}

INLINE tile tile_product(const float *a, int64_t row_stride, int64_t depth_stride, const float *panel, int64_t depth) {
    return tile_product_of(false, a, row_stride, depth_stride, panel, depth);
}

INLINE void tile_scale(tile *t, float factor) {
    EACH_TILE_ROW {
        t->sums[row][0] *= factor;
        t->sums[row][1] *= factor;
    }
}

INLINE void tile_add(tile *t, const float *from, int64_t stride) {
    EACH_TILE_ROW {
        t->sums[row][0] += vec_load(from + row * stride, LANES);
        t->sums[row][1] += vec_load(from + row * stride + LANES, LANES);
    }
}

INLINE void tile_store(const tile *t, float *to, int64_t stride) {
    EACH_TILE_ROW {
        vec_store(to + row * stride, t->sums[row][0], LANES);
        vec_store(to + row * stride + LANES, t->sums[row][1], LANES);
    }
}

/* A matrix to be packed. With `pairs`, it is twice as deep as its panels, and its second half pairs with its first. */
typedef struct {
    const void *data;
    int64_t stride;
    dtype type;
    bool pairs;
} unpacked;

INLINE void prefetch_paired(dtype type, const void *from, int64_t partner) {
    __builtin_prefetch(from);
    if (partner)
        __builtin_prefetch(typed_at(type, from, partner));
}

/* Cuts from[depth, columns] into panels that lie `panel_floats` apart. */
INLINE void panels_from_rows(float *panels, int64_t panel_floats, unpacked from, int64_t depth, int64_t columns) {
    const dtype type = from.type;
    const int64_t partner = from.pairs ? depth * from.stride : 0;
    for (int64_t p = 0; p < depth; p++) {
        const void *row = typed_at(type, from.data, p * from.stride);
        float *to = panels + p * TILE_COLUMNS;
        int64_t column = 0;
        for (; column + TILE_COLUMNS <= columns; column += TILE_COLUMNS, to += panel_floats) {
#pragma GCC unroll 2
            for (int64_t at = 0; at < TILE_COLUMNS; at += LANES) {
                if (at % LINE_FLOATS == 0)
                    prefetch_paired(type, typed_at(type, row, 4 * from.stride + column + at), partner);
                vec_store(to + at, vec_load_paired(type, typed_at(type, row, column + at), partner, LANES), LANES);
            }
        }
        for (int64_t at = 0; column < columns && at < TILE_COLUMNS; at += LANES) {
            const int64_t live = MIN(LANES, columns - column - at);
            vec_store(to + at,
                      live > 0 ? vec_load_paired(type, typed_at(type, row, column + at), partner, live) : vec_of(0),
                      LANES);
        }
    }
}

/* Turns `live` runs of n elements into n rows of a panel. */
INLINE void transpose_square(float *to, unpacked from, int64_t partner, int64_t live, int64_t n) {
    vec square[LANES];
#pragma GCC unroll 16
    for (int64_t lane = 0; lane < LANES; lane++) {
        const void *run = typed_at(from.type, from.data, lane * from.stride);
        prefetch_paired(from.type, typed_at(from.type, run, LANES * from.stride), partner);
        square[lane] = lane < live ? vec_load_paired(from.type, run, partner, n) : vec_of(0);
    }
    vec_transpose(square);
#pragma GCC unroll 16
    for (int64_t lane = 0; lane < n; lane++)
        vec_store(to + lane * TILE_COLUMNS, square[lane], LANES);
}

static __attribute__((noinline, unused)) void transpose_edge(float *to, unpacked from, int64_t partner, int64_t live,
                                                             int64_t n) {
    transpose_square(to, from, partner, live, n);
}

/* As panels_from_rows, from the transpose, from[columns, depth]; the panels follow each other. */
INLINE void panels_from_columns(float *panels, unpacked from, int64_t depth, int64_t columns) {
    const int64_t partner = from.pairs ? depth : 0;
    for (int64_t column = 0; column < round_up(columns, TILE_COLUMNS); column += LANES) {
        float *to = panels + column / TILE_COLUMNS * depth * TILE_COLUMNS + column % TILE_COLUMNS;
        for (int64_t p = 0; p < depth; p += LANES, to += LANES * TILE_COLUMNS) {
            unpacked square = from;
            square.data = typed_at(from.type, from.data, column * from.stride + p);
            if (column + LANES <= columns && p + LANES <= depth)
                transpose_square(to, square, partner, LANES, LANES);
            else
                transpose_edge(to, square, partner, columns - column, MIN(LANES, depth - p));
        }
    }
}
