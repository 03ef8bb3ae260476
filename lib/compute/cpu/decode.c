/* Packing a block of 4-bit weights for a product. A few rows at a time are decoded into floats that stay in L1, and are
 * packed from there as any floats are. */
#include "compute/cpu/decode.h"

#include "compute/cpu/strip.h"

enum { PIECE = 512, ROWS_AHEAD = 16 };

/* Also fetches the same part of a later row, since rows lie too far apart for the processor to foresee. */
INLINE void decode_typed(dtype type, const four_bit_matrix *b, int64_t index, int64_t count, float *out) {
    const int64_t later = index + ROWS_AHEAD * b->stride;
    if (type == DTYPE_NF4) {
        const nf4_block *ahead = (const nf4_block *)b->data + later / NF4_BLOCK;
        for (int64_t byte = 0; byte <= count / 2; byte += 64)
            __builtin_prefetch(ahead->codes + later % NF4_BLOCK / 2 + byte);
        __builtin_prefetch(ahead->scales + later % NF4_BLOCK / NF4_GROUP);
        __builtin_prefetch(&ahead->offset);
    } else {
        const int64_t pair_bytes = type == DTYPE_MXFP4 ? 2 * sizeof(mxfp4_block) : sizeof(plain_block);
        for (int64_t byte = 0; byte <= count / NF4_GROUP * pair_bytes + 32; byte += 64)
            __builtin_prefetch((const char *)b->data + later / NF4_GROUP * pair_bytes + byte);
    }
    if (b->rounding == DTYPE_F32)
        row_decode(type, DTYPE_F32, b->data, index, count, out);
    else
        row_decode(type, b->rounding, b->data, index, count, out);
}

static void decode(const four_bit_matrix *b, int64_t row, int64_t column, int64_t count, float *out) {
    const int64_t index = b->first + row * b->stride + column;
    if (b->type == DTYPE_NF4)
        decode_typed(DTYPE_NF4, b, index, count, out);
    else if (b->type == DTYPE_MXFP4)
        decode_typed(DTYPE_MXFP4, b, index, count, out);
    else if (b->type == DTYPE_FP4)
        decode_typed(DTYPE_FP4, b, index, count, out);
    else
        decode_typed(DTYPE_NF4_PLAIN, b, index, count, out);
}

static void pack_columns(float *panels, const four_bit_matrix *b, int64_t p, int64_t left, const block *part) {
    const int64_t depth = part->depth, width = depth * (1 + part->pairs);
    _Alignas(64) float rows[LANES * 2 * MOST_DEPTH];
    for (int64_t column = 0; column < round_up(part->columns, TILE_COLUMNS); column += LANES) {
        const int64_t live = MAX(MIN(LANES, part->columns - column), 0);
        for (int64_t lane = 0; lane < live; lane++)
            decode(b, left + column + lane, p, width, rows + lane * width);
        memset(rows + live * width, 0, (size_t)((LANES - live) * width) * sizeof *rows);
        float *to = panels + column / TILE_COLUMNS * depth * TILE_COLUMNS + column % TILE_COLUMNS;
        for (int64_t at = 0; at < depth; at += LANES) {
            const unpacked square = {rows + at, width, DTYPE_F32, part->pairs};
            if (MAY_PAIR && part->pairs)
                transpose_square(to + at * TILE_COLUMNS, square, depth, LANES, LANES);
            else
                transpose_square(to + at * TILE_COLUMNS, square, 0, LANES, LANES);
        }
    }
}

static void pack_rows(float *panels, const four_bit_matrix *b, int64_t p, int64_t left, const block *part) {
    const int64_t partner = MAY_PAIR && part->pairs ? PIECE : 0, panel_floats = part->depth * TILE_COLUMNS;
    _Alignas(64) float row[2 * PIECE];
    for (int64_t at = 0; at < part->depth; at++) {
        for (int64_t column = 0; column < part->columns; column += PIECE) {
            const int64_t count = MIN(PIECE, part->columns - column);
            decode(b, p + at, left + column, count, row);
            if (partner)
                decode(b, p + part->depth + at, left + column, count, row + partner);
            float *to = panels + column * part->depth + at * TILE_COLUMNS;
            for (int64_t i = 0; i < count; i += TILE_COLUMNS, to += panel_floats) {
                vec_store(to, vec_load_paired(DTYPE_F32, row + i, partner, LANES), LANES);
                vec_store(to + LANES, vec_load_paired(DTYPE_F32, row + i + LANES, partner, LANES), LANES);
            }
        }
    }
}

void NAMED(pack_four_bit)(float *panels, const four_bit_matrix *b, int64_t p, int64_t column, const block *part) {
    (b->transposed ? pack_columns : pack_rows)(panels, b, p, column, part);
}
