/* How few_rows.c reads a whole panel of a transposed b. Weights are transposed while they are still narrow, several to
 * a lane, which takes a fraction of the shuffles. */
#pragma once

#include "compute/cpu/strip.h"

/* ---- bf16: a lane holds two neighbouring terms ---- */

INLINE void load_bf16_square(vec square[LANES], const uint16_t *run, int64_t stride) {
#pragma GCC unroll 16
    for (int64_t lane = 0; lane < LANES; lane++, run += stride) {
        __asm__("" : "+r"(run)); /* or each row gets a pointer of its own, and they spill */
        square[lane] = vec_load((const float *)run, LANES);
    }
    vec_transpose(square);
}

INLINE vec first_bf16(vec two) {
    return (vec)((vec_bits)two << 16);
}

INLINE vec second_bf16(vec two) {
    return (vec)((vec_bits)two & ~0xffffU);
}

/* ---- 4 bits: a lane holds eight codes ---- */

INLINE vec levels_of(const float *levels, vec_bits codes) {
#ifdef __AVX512F__
    return _mm512_permutexvar_ps((__m512i)codes, vec_load(levels, LANES));
#elif defined(__AVX2__)
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(vec_load(levels, LANES), (__m256i)codes),
                            _mm256_permutevar8x32_ps(vec_load(levels + LANES, LANES), (__m256i)codes),
                            (vec)(codes << 28));
#else
    return (vec){levels[codes[0] & 15], levels[codes[1] & 15], levels[codes[2] & 15], levels[codes[3] & 15]};
#endif
}

/* One run of each of LANES columns. Column c's codes are quarter c / 4 of vector c % 4. */
typedef struct {
    vec codes[4], scales;
} lane_runs;

INLINE void gather_runs(lane_runs *runs, dtype type, const four_bit_matrix *b, int64_t index, int64_t count) {
    for (int64_t lane = 0; lane < LANES; lane++, index += b->stride) {
        for (int64_t i = 0; i < count; i++) {
            const four_bit_run run = four_bit_run_at(type, b->data, index + i * FOUR_BIT_RUN);
            memcpy((char *)&runs[i].codes[lane % 4] + lane / 4 * FOUR_BIT_RUN_BYTES, run.codes, FOUR_BIT_RUN_BYTES);
            runs[i].scales[lane] = run.scale;
        }
    }
}

/* Writes FOUR_BIT_RUN rows of half a panel. */
INLINE void decode_runs(float *panel, const lane_runs *run, const float *levels) {
    const vec *rows = run->codes, scales = run->scales;
    const vec low[] = {INTRINSIC(unpacklo)(rows[0], rows[1]), INTRINSIC(unpacklo)(rows[2], rows[3])};
    const vec high[] = {INTRINSIC(unpackhi)(rows[0], rows[1]), INTRINSIC(unpackhi)(rows[2], rows[3])};
    const vec words[] = {INTRINSIC(shuffle)(low[0], low[1], 0x44), INTRINSIC(shuffle)(low[0], low[1], 0xee),
                         INTRINSIC(shuffle)(high[0], high[1], 0x44), INTRINSIC(shuffle)(high[0], high[1], 0xee)};
    float own_levels[FOUR_BIT_LEVELS]; /* which no store can change, so they stay in registers */
    memcpy(own_levels, levels, sizeof own_levels);
#pragma GCC unroll 32
    for (int64_t p = 0; p < FOUR_BIT_RUN; p++) {
        const vec_bits codes = (vec_bits)words[p % FOUR_BIT_RUN_BYTES / 4] >> (p % 4 * 8 + p / FOUR_BIT_RUN_BYTES * 4);
        vec_store(panel + p * TILE_COLUMNS, levels_of(own_levels, codes) * scales, LANES);
    }
}

/* Packs the whole runs that have terms [first, first + terms), and returns where `first` lies in the panel. It does
 * not round the weights. */
static inline float *pack_codes(float *panel, const four_bit_matrix *b, int64_t column, int64_t first, int64_t terms) {
    const int64_t skipped = first % FOUR_BIT_RUN, count = divide_up(skipped + terms, FOUR_BIT_RUN);
    lane_runs runs[MOST_DEPTH / FOUR_BIT_RUN + 1];
    for (int64_t half = 0; half < TILE_COLUMNS; half += LANES) {
        const int64_t index = b->first + (column + half) * b->stride + first - skipped;
        if (b->type == DTYPE_NF4)
            gather_runs(runs, DTYPE_NF4, b, index, count);
        else if (b->type == DTYPE_MXFP4)
            gather_runs(runs, DTYPE_MXFP4, b, index, count);
        else /* FP4 lies as this does */
            gather_runs(runs, DTYPE_NF4_PLAIN, b, index, count);
        for (int64_t i = 0; i < count; i++)
            decode_runs(panel + i * FOUR_BIT_RUN * TILE_COLUMNS + half, &runs[i], four_bit_levels(b->type));
    }
    return panel + skipped * TILE_COLUMNS;
}
