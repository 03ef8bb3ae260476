/* The three float types. */
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "formats/dtype.h"

typedef union {
    float value;
    uint32_t bits;
} float_bits;

static float widen_half(uint16_t half) {
    uint32_t size = half & 0x7fffU;
    float_bits wide = {.bits = size << 13};
    if (size >= 0x7c00)
        wide.bits |= 0x7f800000U;
    else
        wide.value *= 0x1p112F; /* moves the exponent's bias, and normalises subnormals */
    return half >> 15 ? -wide.value : wide.value;
}

static uint32_t shift_to_nearest_even(uint32_t bits, int shift) {
    return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static uint16_t narrow_half(float value) {
    float_bits size = {fabsf(value)};
    uint32_t half;
    if (isnan(value))
        half = 0x7e00;
    else if (size.value >= 65520)
        half = 0x7c00;
    else if (size.value < 0x1p-14F)
        half = (uint32_t)lrintf(size.value * 0x1p24F);
    else
        half = shift_to_nearest_even(size.bits - (112U << 23), 13);
    return (uint16_t)(signbit(value) ? half | 0x8000 : half);
}

/* Leaves the bf16 value in the upper 16 bits. There is no branch, so that loops over this are vectorised. */
static uint32_t round_to_bf16(uint32_t bits) {
    const uint32_t is_nan = -(uint32_t)((int32_t)(bits & 0x7fffffffU) > 0x7f800000);
    return (is_nan & 0x7fc00000U) | (~is_nan & shift_to_nearest_even(bits, 16) << 16);
}

typedef uint16_t loose_half __attribute__((aligned(1), may_alias));
typedef uint32_t loose_bits __attribute__((aligned(1), may_alias));

static void widen_fp32(const void *from, float *to, int64_t count) {
    memcpy(to, from, (size_t)count * sizeof(float));
}

static void narrow_fp32(const float *from, void *to, int64_t count) {
    memmove(to, from, (size_t)count * sizeof(float));
}

const dtype_traits fp32_traits = {
    .name = "fp32",
    .file_name = "F32",
    .torch_name = "float32",
    .block_elements = 1,
    .block_bytes = 4,
    .widen = widen_fp32,
    .narrow = narrow_fp32,
};

static void widen_bf16(const void *from, float *to, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        ((loose_bits *)to)[i] = (uint32_t)((const loose_half *)from)[i] << 16;
}

static void narrow_bf16(const float *from, void *to, int64_t count) {
#pragma omp simd /* in place, an element lands only on those that have been read */
    for (int64_t i = 0; i < count; i++)
        ((loose_half *)to)[i] = (uint16_t)(round_to_bf16(((const loose_bits *)from)[i]) >> 16);
}

const dtype_traits bf16_traits = {
    .name = "bf16",
    .file_name = "BF16",
    .torch_name = "bfloat16",
    .block_elements = 1,
    .block_bytes = 2,
    .widen = widen_bf16,
    .narrow = narrow_bf16,
};

static void widen_fp16(const void *from, float *to, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = widen_half(((const loose_half *)from)[i]);
}

static void narrow_fp16(const float *from, void *to, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        ((loose_half *)to)[i] = narrow_half(from[i]);
}

const dtype_traits fp16_traits = {
    .name = "fp16",
    .file_name = "F16",
    .torch_name = "float16",
    .block_elements = 1,
    .block_bytes = 2,
    .widen = widen_fp16,
    .narrow = narrow_fp16,
};

__attribute__((target_clones("avx512f", "avx2", "default"))) static void round_all_to_bf16(loose_bits *x,
                                                                                           int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        x[i] = round_to_bf16(x[i]);
}

void dtype_round(dtype type, float *x, int64_t count) {
    CHECK(dtype_is_float(type));
    if (type == DTYPE_BF16)
        round_all_to_bf16((loose_bits *)x, count);
    for (int64_t i = 0; type == DTYPE_F16 && i < count; i++)
        x[i] = widen_half(narrow_half(x[i]));
}
