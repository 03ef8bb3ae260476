/* A vector of floats as wide as the instruction set allows. +, -, * and / are the IEEE operations, lane by lane;
 * only vec_fma may round differently from one set to another. */
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#else
#include <emmintrin.h> /* which compiles in a tenth of the time */
#endif
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "formats/dtype.h"

#define INLINE static inline __attribute__((always_inline))

#ifdef __AVX512F__
enum { LANES = 16 };
#define INTRINSIC(name) _mm512_##name##_ps
#elif defined(__AVX2__)
enum { LANES = 8 };
#define INTRINSIC(name) _mm256_##name##_ps
#else
enum { LANES = 4 };
#define INTRINSIC(name) _mm_##name##_ps
#endif

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t vec_mask __attribute__((vector_size(LANES * sizeof(float))));
typedef uint32_t vec_bits __attribute__((vector_size(LANES * sizeof(float))));

/* Runs the statements over [0, count), with `i` the index and `n` the number of live lanes: a constant but for the
 * last round. */
#define LANEWISE(count, ...)                    \
    do {                                        \
        const int64_t end_ = (count);           \
        int64_t i = 0;                          \
        for (; i + LANES <= end_; i += LANES) { \
            const int64_t n = LANES;            \
            __VA_ARGS__                         \
        }                                       \
        if (i < end_) {                         \
            const int64_t n = end_ - i;         \
            __VA_ARGS__                         \
        }                                       \
    } while (0)

INLINE vec vec_of(float value) {
    return INTRINSIC(set1)(value);
}

INLINE vec_mask vec_lane_numbers(void) {
    vec_mask lanes;
    for (int lane = 0; lane < LANES; lane++)
        lanes[lane] = lane;
    return lanes;
}

INLINE vec_mask vec_first_lanes(int64_t n) {
    return vec_lane_numbers() < (int32_t)n;
}

/* Zeroes the lanes from n on. */
INLINE vec vec_only(vec x, int64_t n) {
    return n == LANES ? x : (vec)(vec_first_lanes(n) & (vec_mask)x);
}

INLINE vec vec_select(vec_mask mask, vec yes, vec no) {
    return (vec)((mask & (vec_mask)yes) | (~mask & (vec_mask)no));
}

/* Lanes from n on are zero. */
INLINE vec vec_load(const float *from, int64_t n) {
    if (n == LANES)
        return INTRINSIC(loadu)(from);
#ifdef __AVX512F__
    return _mm512_maskz_loadu_ps((__mmask16)((1U << n) - 1), from);
#else
    float lanes[LANES] = {0};
    memcpy(lanes, from, (size_t)n * sizeof(float));
    return INTRINSIC(loadu)(lanes);
#endif
}

/* The address of an element, for a `type` that is known when this is inlined. */
INLINE const void *typed_at(dtype type, const void *array, int64_t index) {
    return (const char *)array + index * (type == DTYPE_F32 ? 4 : 2);
}

/* As vec_load, from an array of any type. */
INLINE vec vec_load_typed(dtype type, const void *from, int64_t n) {
    if (type == DTYPE_F32)
        return vec_load(from, n);
#ifdef __AVX512F__
    if (n == LANES && type == DTYPE_F16)
        return _mm512_cvtph_ps(_mm256_loadu_si256(from));
    if (n == LANES)
        return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
#elif defined(__AVX2__)
    if (n == LANES && type == DTYPE_F16)
        return _mm256_cvtph_ps(_mm_loadu_si128(from));
    if (n == LANES)
        return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16);
#endif
    float lanes[LANES] = {0};
    dtype_widen(type, from, lanes, n);
    return INTRINSIC(loadu)(lanes);
}

INLINE void vec_store(float *to, vec value, int64_t n) {
    if (n == LANES) {
        INTRINSIC(storeu)(to, value);
        return;
    }
#ifdef __AVX512F__
    _mm512_mask_storeu_ps(to, (__mmask16)((1U << n) - 1), value);
#else
    float lanes[LANES];
    INTRINSIC(storeu)(lanes, value);
    memcpy(to, lanes, (size_t)n * sizeof(float));
#endif
}

INLINE vec vec_fma(vec a, vec b, vec c) {
#ifdef __FMA__
    return INTRINSIC(fmadd)(a, b, c);
#else
    return a * b + c;
#endif
}

/* AVX-512's bf16 instruction multiplies twice as much as an FMA: each lane holds a *pair* of bf16, and gets the sum of
 * two products. */
#ifdef __AVX512F__
enum { MAY_PAIR = true };

INLINE vec vec_fma_pairs(vec a, vec b, vec c) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); /* an intrinsic would bar the other processors */
    return c;
}
#else
enum { MAY_PAIR = false };
#define vec_fma_pairs vec_fma
#endif

/* As vec_load_typed. Unless `partner` is 0, each lane is paired with the element that many further on; both must be
 * exact in bf16. */
INLINE vec vec_load_paired(dtype type, const void *from, int64_t partner, int64_t n) {
    const vec first = vec_load_typed(type, from, n);
    if (!partner)
        return first;
    return (vec)((vec_bits)first >> 16 | ((vec_bits)vec_load_typed(type, typed_at(type, from, partner), n) & ~0xffffU));
}

/* Both give b when either is NaN. */
INLINE vec vec_max(vec a, vec b) {
    return INTRINSIC(max)(a, b);
}

INLINE vec vec_min(vec a, vec b) {
    return INTRINSIC(min)(a, b);
}

INLINE vec_mask vec_is_nan(vec x) {
    return ~(x <= INFINITY);
}

INLINE vec vec_sqrt(vec x) {
    return INTRINSIC(sqrt)(x);
}

/* Folds the upper half of the lanes onto the lower, until one is left. */
#define DEFINE_FOLD(name, operation)                                                         \
    INLINE float name(vec x) {                                                               \
        __m128 quarters[LANES / 4];                                                          \
        memcpy(quarters, &x, sizeof x);                                                      \
        _Pragma("GCC unroll 2") for (int half = LANES / 8; half; half /= 2) {                \
            _Pragma("GCC unroll 2") for (int i = 0; i < half; i++) quarters[i] =             \
                operation(quarters[i], quarters[i + half]);                                  \
        }                                                                                    \
        const __m128 pair = operation(quarters[0], _mm_movehl_ps(quarters[0], quarters[0])); \
        return operation(pair, _mm_shuffle_ps(pair, pair, 1))[0];                            \
    }
DEFINE_FOLD(vec_sum, _mm_add_ps)
DEFINE_FOLD(vec_highest, _mm_max_ps)

/* Within 2 units in the last place. Below -80 it is 0, so that no later product is a slow subnormal; above 87 it stays
 * at e^87. NaN gives NaN. */
INLINE vec vec_exp(vec x) {
    const vec rounder = vec_of(0x1.8p23F); /* adding it leaves the nearest integer in the low bits */
    vec_mask vanishes = x < -80.0F;
    x = vec_min(vec_of(87), x);
    vec shifted = vec_fma(x, vec_of((float)M_LOG2E), rounder), power = shifted - rounder;
    vec rest = vec_fma(power, vec_of(-0.693359375F), x); /* ln 2 in two parts, the first exact in a product */
    rest = vec_fma(power, vec_of(2.12194440e-4F), rest);
    /* A minimax fit of e^rest for |rest| <= ln 2 / 2. */
    vec series = vec_fma(vec_of(0.00138144672F), rest, vec_of(0.00836878084F));
    series = vec_fma(series, rest, vec_of(0.0416683927F));
    series = vec_fma(series, rest, vec_of(0.166665196F));
    series = vec_fma(series, rest, vec_of(0.49999994F));
    series = vec_fma(series, rest, vec_of(1));
    series = vec_fma(series, rest, vec_of(1));
    vec scale = (vec)(((vec_bits)shifted << 23) + (vec_bits)vec_of(1));
    return (vec)(~vanishes & (vec_mask)(series * scale));
}

/* Within 3 units in the last place. Near 0, where the exponential's form would cancel, it is Cephes' polynomial. */
INLINE vec vec_tanh(vec x) {
    const vec square = x * x;
    vec series = vec_fma(vec_of(-5.70498872745e-3F), square, vec_of(2.06390887954e-2F));
    series = vec_fma(series, square, vec_of(-5.37397155531e-2F));
    series = vec_fma(series, square, vec_of(1.33314422036e-1F));
    series = vec_fma(series, square, vec_of(-3.33332819422e-1F));
    return vec_select(square < 0.39F, vec_fma(series * square, x, x), 1.0F - 2.0F / (vec_exp(x + x) + 1.0F));
}

/* Among every fourth vector, taking four lanes as one element. */
#ifdef __AVX512F__
INLINE void transpose_quarters(const vec *from, vec *to) {
    const vec upper_even = _mm512_shuffle_f32x4(from[0], from[4], 0x88);
    const vec upper_odd = _mm512_shuffle_f32x4(from[0], from[4], 0xdd);
    const vec lower_even = _mm512_shuffle_f32x4(from[8], from[12], 0x88);
    const vec lower_odd = _mm512_shuffle_f32x4(from[8], from[12], 0xdd);
    to[0] = _mm512_shuffle_f32x4(upper_even, lower_even, 0x88);
    to[4] = _mm512_shuffle_f32x4(upper_odd, lower_odd, 0x88);
    to[8] = _mm512_shuffle_f32x4(upper_even, lower_even, 0xdd);
    to[12] = _mm512_shuffle_f32x4(upper_odd, lower_odd, 0xdd);
}
#elif defined(__AVX2__)
INLINE void transpose_quarters(const vec *from, vec *to) {
    to[0] = _mm256_permute2f128_ps(from[0], from[4], 0x20);
    to[4] = _mm256_permute2f128_ps(from[0], from[4], 0x31);
}
#endif

INLINE void vec_transpose(vec rows[LANES]) {
#ifdef __AVX2__
    vec pairs[LANES], quads[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = INTRINSIC(unpacklo)(rows[i], rows[i + 1]);
        pairs[i + 1] = INTRINSIC(unpackhi)(rows[i], rows[i + 1]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < LANES; i += 2) {
        int from = i / 4 * 4 + i / 2 % 2;
        quads[i] = INTRINSIC(shuffle)(pairs[from], pairs[from + 2], 0x44);
        quads[i + 1] = INTRINSIC(shuffle)(pairs[from], pairs[from + 2], 0xee);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++)
        transpose_quarters(quads + i, rows + i);
#else
    _MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
#endif
}

/* Operations on whole rows that several kernels share. */

/* The floats in a line of the cache. A stride that is longer by this keeps rows off the same cache sets. */
enum { LINE_FLOATS = 16 };

/* For short runs a long way apart, which the processor does not fetch by itself. */
INLINE void row_prefetch(const float *x, int64_t count) {
    for (int64_t at = 0; at < count; at += LINE_FLOATS)
        __builtin_prefetch(x + at, 0, 2);
}

INLINE float row_dot(const float *a, const float *b, int64_t count) {
    vec sum = {0};
    LANEWISE(count, sum = vec_fma(vec_load(a + i, n), vec_load(b + i, n), sum););
    return vec_sum(sum);
}

INLINE void row_add(float *out, const float *a, const float *b, int64_t count) {
    LANEWISE(count, vec_store(out + i, vec_load(a + i, n) + vec_load(b + i, n), n););
}

INLINE void row_add_scaled(float *out, const float *x, float factor, int64_t count) {
    LANEWISE(count, vec_store(out + i, vec_load(out + i, n) + vec_load(x + i, n) * factor, n););
}

INLINE void row_scale(float *out, const float *x, float factor, int64_t count) {
    LANEWISE(count, vec_store(out + i, vec_load(x + i, n) * factor, n););
}

INLINE float row_highest(const float *x, int64_t count) {
    const vec lowest = vec_of(-INFINITY);
    vec highest = lowest;
    LANEWISE(count,
             highest = vec_max(highest, n == LANES ? vec_load(x + i, n)
                                                   : vec_select(vec_first_lanes(n), vec_load(x + i, n), lowest)););
    return vec_highest(highest);
}

/* x = exp(x - shift), in place; returns the sum. */
INLINE float row_exp(float *x, float shift, int64_t count) {
    vec sum = {0};
    LANEWISE(count, {
        vec exponential = vec_exp(vec_load(x + i, n) - shift);
        vec_store(x + i, exponential, n);
        sum += vec_only(exponential, n);
    });
    return vec_sum(sum);
}
