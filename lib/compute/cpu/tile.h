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
INLINE tile tile_product(const float *a, int64_t row_stride, int64_t depth_stride, const float *panel, int64_t depth) {
    tile t;
    EACH_TILE_ROW t.sums[row][0] = t.sums[row][1] = vec_of(0);
#pragma GCC unroll 4
    for (int64_t p = 0; p < depth; p++, a += depth_stride, panel += TILE_COLUMNS) {
        vec left = vec_load(panel, LANES), right = vec_load(panel + LANES, LANES);
        EACH_TILE_ROW {
            vec factor = vec_of(a[row * row_stride]);
            t.sums[row][0] = vec_fma(factor, left, t.sums[row][0]);
            t.sums[row][1] = vec_fma(factor, right, t.sums[row][1]);
        }
    }
    return t;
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

/* Cuts from[depth, columns] into panels that lie `panel_floats` apart. */
INLINE void panels_from_rows(float *panels, int64_t panel_floats, dtype type, const void *from, int64_t stride,
                             int64_t depth, int64_t columns) {
    for (int64_t p = 0; p < depth; p++, from = typed_at(type, from, stride)) {
        float *to = panels + p * TILE_COLUMNS;
        int64_t column = 0;
        for (; column + TILE_COLUMNS <= columns; column += TILE_COLUMNS, to += panel_floats) {
            __builtin_prefetch(typed_at(type, from, 4 * stride + column));
            vec_store(to, vec_load_typed(type, typed_at(type, from, column), LANES), LANES);
            vec_store(to + LANES, vec_load_typed(type, typed_at(type, from, column + LANES), LANES), LANES);
        }
        if (column < columns) {
            memset(to, 0, TILE_COLUMNS * sizeof(float));
            dtype_widen(type, typed_at(type, from, column), to, columns - column);
        }
    }
}

/* The same from the transpose, from[columns, depth]; the panels follow each other. */
INLINE void panels_from_columns(float *panels, dtype type, const void *from, int64_t stride, int64_t depth,
                                int64_t columns) {
    for (int64_t column = 0; column < round_up(columns, TILE_COLUMNS); column += LANES) {
        float *to = panels + column / TILE_COLUMNS * depth * TILE_COLUMNS + column % TILE_COLUMNS;
        int64_t p = 0;
        for (; column + LANES <= columns && p + LANES <= depth; p += LANES) {
            vec square[LANES];
#pragma GCC unroll 16
            for (int64_t lane = 0; lane < LANES; lane++) {
                __builtin_prefetch(typed_at(type, from, (column + LANES + lane) * stride + p));
                square[lane] = vec_load_typed(type, typed_at(type, from, (column + lane) * stride + p), LANES);
            }
            vec_transpose(square);
#pragma GCC unroll 16
            for (int64_t lane = 0; lane < LANES; lane++)
                vec_store(to + (p + lane) * TILE_COLUMNS, square[lane], LANES);
        }
        for (; p < depth; p++) {
            vec_store(to + p * TILE_COLUMNS, vec_of(0), LANES);
            for (int64_t lane = 0; lane < MIN(LANES, columns - column); lane++)
                to[p * TILE_COLUMNS + lane] =
                    vec_load_typed(type, typed_at(type, from, (column + lane) * stride + p), 1)[0];
        }
    }
}
