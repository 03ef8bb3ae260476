/* A strip of TILE_ROWS rows of A times a packed block of B: what matmul and the experts' products are made of. */
#pragma once

#include "compute/cpu/cpu.h"
#include "compute/cpu/decode.h"
#include "compute/cpu/tile.h"

/* The product of some rows of A with one packed block of B. */
typedef struct {
    const float *panels;
    int64_t depth, columns, stride;
    float *out;
    const float *addend, *bias;
    float factor;
    bool pairs; /* `depth` counts these */
} block;

static __attribute__((unused)) void store_edge(const block *b, const float *sums, int64_t first_row, int64_t rows,
                                               int64_t first_column) {
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = first_column; column < MIN(first_column + TILE_COLUMNS, b->columns); column++) {
            int64_t at = (first_row + row) * b->stride + column;
            float sum = sums[row * TILE_COLUMNS + column - first_column];
            sum = b->addend ? sum + b->addend[at] : sum;
            b->out[at] = b->bias ? sum + b->bias[column] : sum;
        }
    }
}

/* The part of A that comes next, fetched into L2 a few rows with each tile. */
typedef struct {
    const float *next;
    int64_t stride, width, rows_left, rows_per_tile;
} lookahead;

INLINE void fetch_ahead(lookahead *ahead) {
    for (int64_t i = 0; i < ahead->rows_per_tile && ahead->rows_left > 0; i++, ahead->rows_left--) {
        row_prefetch(ahead->next, ahead->width + LINE_FLOATS - 1); /* it may start within a line */
        ahead->next += ahead->stride;
    }
}

/* A line that a row shares with the tile before it came with that one. */
INLINE void fetch_tile(const float *first, int64_t stride) {
    EACH_TILE_ROW {
        for (int64_t last = TILE_COLUMNS - 1; last > 0; last -= LINE_FLOATS)
            __builtin_prefetch(first + row * stride + last);
    }
}

INLINE void multiply_strip(const block *b, const float *a, int64_t row_stride, int64_t depth_stride, int64_t first_row,
                           int64_t rows, lookahead *ahead) {
    for (int64_t column = 0; column < b->columns; column += TILE_COLUMNS) {
        int64_t at = first_row * b->stride + column;
        fetch_tile(b->out + at, b->stride);
        if (b->addend && b->addend != b->out)
            fetch_tile(b->addend + at, b->stride);
        fetch_ahead(ahead);
        const float *panel = b->panels + column * b->depth;
        tile t = MAY_PAIR && b->pairs ? tile_product_of(true, a, row_stride, depth_stride, panel, b->depth)
                                      : tile_product(a, row_stride, depth_stride, panel, b->depth);
        if (b->factor != 1)
            tile_scale(&t, b->factor);
        if (rows < TILE_ROWS || column + TILE_COLUMNS > b->columns) {
            float sums[TILE_ROWS * TILE_COLUMNS];
            tile_store(&t, sums, TILE_COLUMNS);
            store_edge(b, sums, first_row, rows, column);
            continue;
        }
        if (b->addend)
            tile_add(&t, b->addend + at, b->stride);
        if (b->bias)
            tile_add(&t, b->bias + column, 0);
        tile_store(&t, b->out + at, b->stride);
    }
}

INLINE void pack_typed(float *panels, dtype type, bool pairs, const matmul_operand *b, int64_t p, int64_t column,
                       const block *part) {
    const unpacked from = {typed_at(type, b->data, b->transposed ? column * b->stride + p : p * b->stride + column),
                           b->stride, type, pairs};
    if (b->transposed)
        panels_from_columns(panels, from, part->depth, part->columns);
    else
        panels_from_rows(panels, part->depth * TILE_COLUMNS, from, part->depth, part->columns);
}

/* As pack_typed. */
void NAMED(pack_four_bit)(float *panels, const four_bit_matrix *b, int64_t p, int64_t column, const block *part);
/* The same for matmul's b, of any type. */
void NAMED(pack_block)(float *panels, const matmul_args *args, const four_bit_matrix *four_bit, int64_t p,
                       int64_t column, const block *part);

/* matmul in layers of `depth` terms or pairs. Returns false, and does nothing, unless it suits the shape. */
bool NAMED(matmul_few_rows)(device *on, const matmul_args *args, const four_bit_matrix *four_bit, int64_t depth,
                            bool pairs);
