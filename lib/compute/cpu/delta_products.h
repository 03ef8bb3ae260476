/* The products inside a chunk of the gated delta rule. Their operands are small, stay in the cache and are each used
 * in several roles, so they lie row by row and are not packed into panels. */
#pragma once

#include "compute/cpu/tile.h"

/* It has room for whole tiles. What lies past its rows and columns never reaches a result inside them. */
typedef struct {
    float *at;
    int64_t pitch;
} matrix;

/* An odd number of cache lines, so that a tile's columns spread over all the sets. */
static inline int64_t pitch_for(int64_t columns) {
    return round_up(columns, 2 * LINE_FLOATS) + LINE_FLOATS;
}

INLINE float *row_of(matrix m, int64_t row) {
    return m.at + row * m.pitch;
}

INLINE matrix rows_from(matrix m, int64_t row) {
    return (matrix){row_of(m, row), m.pitch};
}

/* What of a product is triangular, with its diagonal. */
typedef enum { NO_TRIANGLE, LOWER_RESULT, LOWER_LEFT, UPPER_LEFT } triangle;

/* out[rows, columns] = keep * out + left[rows, depth] right[depth, columns]. With a `keep` of 0, out is not read. */
typedef struct {
    matrix out, left, right;
    int64_t rows, columns, depth;
    float keep;
    bool transposed; /* left is stored as its transpose */
    triangle triangle;
} product;

INLINE tile tile_times(const float *from, int64_t stride, float factor) {
    tile t;
    EACH_TILE_ROW {
        t.sums[row][0] = vec_load(from + row * stride, LANES) * factor;
        t.sums[row][1] = vec_load(from + row * stride + LANES, LANES) * factor;
    }
    return t;
}

INLINE void multiply_strided(const product *p, int64_t row_stride, int64_t depth_stride) {
    for (int64_t column = 0; column < p->columns; column += TILE_COLUMNS) {
        for (int64_t top = p->triangle == LOWER_RESULT ? column / TILE_ROWS * TILE_ROWS : 0; top < p->rows;
             top += TILE_ROWS) {
            const int64_t first = p->triangle == UPPER_LEFT ? top : 0;
            const int64_t end = p->triangle == LOWER_LEFT ? MIN(top + TILE_ROWS, p->depth) : p->depth;
            float *out = row_of(p->out, top) + column;
            tile t;
            if (p->keep != 0)
                t = tile_times(out, p->out.pitch, p->keep);
            else
                EACH_TILE_ROW t.sums[row][0] = t.sums[row][1] = vec_of(0);
            tile_add_product(&t, false, p->left.at + top * row_stride + first * depth_stride, row_stride, depth_stride,
                             row_of(p->right, first) + column, p->right.pitch, end - first);
            tile_store(&t, out, p->out.pitch);
        }
    }
}

static __attribute__((noinline)) void multiply(const product *p) {
    if (p->transposed)
        multiply_strided(p, 1, p->left.pitch);
    else
        multiply_strided(p, p->left.pitch, 1);
}

#define MULTIPLY(...) multiply(&(product){__VA_ARGS__})

INLINE void solve_tile(bool upwards, float *x, int64_t pitch, matrix n, const float *beta, int64_t top, int64_t rows) {
    const int64_t row_stride = upwards ? 1 : n.pitch, depth_stride = upwards ? n.pitch : 1;
    const int64_t first = upwards ? top + TILE_ROWS : 0, end = upwards ? rows : top;
    const float *own = n.at + top * row_stride;
    tile t = tile_times(x + top * pitch, pitch, 1);
    tile_add_product(&t, false, own + first * depth_stride, row_stride, depth_stride, x + first * pitch, pitch,
                     end - first);
#pragma GCC unroll 6
    for (int64_t step = 0; step < TILE_ROWS; step++) {
        const int64_t done = upwards ? TILE_ROWS - 1 - step : step;
        t.sums[done][0] *= beta[top + done];
        t.sums[done][1] *= beta[top + done];
        EACH_TILE_ROW {
            if (upwards ? row >= done : row <= done)
                continue;
            const vec factor = vec_of(own[row * row_stride + (top + done) * depth_stride]);
            t.sums[row][0] = vec_fma(factor, t.sums[done][0], t.sums[row][0]);
            t.sums[row][1] = vec_fma(factor, t.sums[done][1], t.sums[row][1]);
        }
    }
    tile_store(&t, x + top * pitch, pitch);
}

/* Replaces x by the y with y = beta (x + n y), where n lies below the diagonal; `upwards`, by that with n transposed.
 * The rows are whole tiles. */
INLINE void solve(bool upwards, matrix x, matrix n, const float *beta, int64_t rows, int64_t columns) {
    for (int64_t done = 0; done < rows; done += TILE_ROWS)
        for (int64_t column = 0; column < columns; column += TILE_COLUMNS)
            solve_tile(upwards, x.at + column, x.pitch, n, beta, upwards ? rows - TILE_ROWS - done : done, rows);
}

/* Of from[rows, columns], in whole squares. */
static __attribute__((noinline)) void transpose(matrix to, matrix from, int64_t rows, int64_t columns) {
    for (int64_t top = 0; top < rows; top += LANES) {
        for (int64_t column = 0; column < columns; column += LANES) {
            vec square[LANES];
#pragma GCC unroll 16
            for (int64_t lane = 0; lane < LANES; lane++)
                square[lane] = top + lane < rows ? vec_load(row_of(from, top + lane) + column, LANES) : vec_of(0);
            vec_transpose(square);
#pragma GCC unroll 16
            for (int64_t lane = 0; lane < LANES; lane++)
                vec_store(row_of(to, column + lane) + top, square[lane], LANES);
        }
    }
}

static __attribute__((noinline)) void scale_rows(matrix m, const float *factors, float sign, int64_t rows,
                                                 int64_t columns) {
    for (int64_t row = 0; row < rows; row++)
        row_scale(row_of(m, row), row_of(m, row), sign * factors[row], round_up(columns, LANES));
}

static __attribute__((noinline)) void copy_rows(matrix to, const float *from, int64_t stride, int64_t rows,
                                                int64_t columns) {
    for (int64_t row = 0; row < rows; row++)
        memcpy(row_of(to, row), from + row * stride, (size_t)columns * sizeof(float));
}

static inline void clear_rows(matrix m, int64_t first, int64_t end) {
    memset(row_of(m, first), 0, (size_t)((end - first) * m.pitch) * sizeof(float));
}
