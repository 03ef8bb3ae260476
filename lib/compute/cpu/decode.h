/* Decoding 4-bit weights with vectors. Under a 16-bit precision a decoded weight is rounded to it, as on a GPU. */
#pragma once

#include "compute/cpu/vec.h"
#include "formats/quantized/four_bit.h"

/* A run's 16 levels times its scale, in as many vectors as that takes. */
typedef struct {
    vec parts[FOUR_BIT_LEVELS / LANES];
} level_table;

INLINE vec vec_round(dtype type, vec x) {
    if (type == DTYPE_F32)
        return x;
    if (type == DTYPE_BF16)
        return vec_select(vec_is_nan(x), x, (vec)(((vec_bits)x + 0x7fffU + ((vec_bits)x >> 16 & 1)) & ~0xffffU));
#ifdef __AVX512F__
    return _mm512_cvtph_ps(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
    dtype_round(type, (float *)&x, LANES);
    return x;
#endif
}

INLINE level_table levels_scaled(const float *levels, float scale, dtype rounding) {
    level_table table;
#pragma GCC unroll 4
    for (int64_t part = 0; part < FOUR_BIT_LEVELS / LANES; part++)
        table.parts[part] = vec_round(rounding, vec_load(levels + part * LANES, LANES) * scale);
    return table;
}

/* The weights of a run from `first` on, which is a multiple of LANES below FOUR_BIT_RUN. */
INLINE vec vec_decode(const level_table *table, const uint8_t *codes, int64_t first) {
#ifdef __AVX512F__
    const vec_bits bytes = (vec_bits)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)codes));
    return _mm512_permutexvar_ps((__m512i)(bytes >> (uint32_t)(first / 4)), table->parts[0]);
#elif defined(__AVX2__)
    const vec_bits bytes = (vec_bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(codes + (first & LANES))));
    const vec_bits code = first & FOUR_BIT_RUN_BYTES ? bytes >> 4 : bytes;
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table->parts[0], (__m256i)code),
                            _mm256_permutevar8x32_ps(table->parts[1], (__m256i)code), (vec)(code << 28));
#else
    vec weights = {0};
    for (int lane = 0; lane < LANES; lane++) {
        const int code = four_bit_code(codes, first + lane);
        weights[lane] = table->parts[code / LANES][code % LANES];
    }
    return weights;
#endif
}

/* A matrix of a 4-bit type. Its stride is whole runs. */
typedef struct {
    dtype type, rounding;
    const void *data;
    int64_t first, stride; /* `first` is the index of its first element in `data` */
    bool transposed;
} four_bit_matrix;

/* Elements [index, index + count) of `data`. Both are multiples of LANES. */
INLINE void row_decode(dtype type, dtype rounding, const void *data, int64_t index, int64_t count, float *out) {
    const float *levels = four_bit_levels(type);
    const int64_t group = type == DTYPE_MXFP4 ? FOUR_BIT_RUN : NF4_GROUP; /* has one scale */
    for (int64_t at = index & -group; at < index + count; at += group) {
        const four_bit_run run = four_bit_run_at(type, data, at);
        const level_table table = levels_scaled(levels, run.scale, rounding);
#pragma GCC unroll 16
        for (int64_t i = 0; i < group; i += LANES)
            if (at + i >= index && at + i < index + count)
                vec_store(out + (at + i - index),
                          vec_decode(&table, run.codes + i / FOUR_BIT_RUN * FOUR_BIT_RUN_BYTES, i % FOUR_BIT_RUN),
                          LANES);
    }
}
