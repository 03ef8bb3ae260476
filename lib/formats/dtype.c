#include "formats/dtype.h"

#include <math.h>

#include "base/text.h"

static const struct {
    const char *name, *file_name, *torch_name;
    int64_t bytes;
} types[] = {{"fp32", "F32", "float32", 4}, {"bf16", "BF16", "bfloat16", 2}, {"fp16", "F16", "float16", 2}};

const char *dtype_name(dtype type) {
    return types[type].name;
}

int64_t dtype_bytes(dtype type) {
    return types[type].bytes;
}

const char *dtype_file_name(dtype type) {
    return types[type].file_name;
}

const char *dtype_torch_name(dtype type) {
    return types[type].torch_name;
}

bool dtype_from_name(const char *name, dtype *out) {
    for (*out = 0; *out < COUNT(types); ++*out)
        if (text_equal(name, types[*out].name))
            return true;
    return false;
}

bool dtype_from_file_name(const char *name, dtype *out) {
    for (*out = 0; *out < COUNT(types); ++*out)
        if (text_equal(name, types[*out].file_name))
            return true;
    return false;
}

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

/* In the upper half. It has no branch, so that loops over it are vectorised. */
static uint32_t round_brain(uint32_t bits) {
    const uint32_t is_nan = -(uint32_t)((int32_t)(bits & 0x7fffffffU) > 0x7f800000);
    return (is_nan & 0x7fc00000U) | (~is_nan & shift_to_nearest_even(bits, 16) << 16);
}

typedef uint16_t loose_half __attribute__((aligned(1), may_alias));
typedef uint32_t loose_bits __attribute__((aligned(1), may_alias));

void dtype_widen(dtype type, const void *from, float *to, int64_t count) {
    const loose_half *narrow = from;
    if (type == DTYPE_F32) {
        memcpy(to, from, (size_t)count * sizeof(float));
    } else if (type == DTYPE_BF16) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            ((loose_bits *)to)[i] = (uint32_t)narrow[i] << 16;
    } else {
        for (int64_t i = 0; i < count; i++)
            to[i] = widen_half(narrow[i]);
    }
}

void dtype_narrow(dtype type, const float *from, void *to, int64_t count) {
    loose_half *narrow = to;
    if (type == DTYPE_F32) {
        memmove(to, from, (size_t)count * sizeof(float));
    } else if (type == DTYPE_BF16) {
#pragma omp simd /* in place, an element lands only on those that have been read */
        for (int64_t i = 0; i < count; i++)
            narrow[i] = (uint16_t)(round_brain(((const loose_bits *)from)[i]) >> 16);
    } else {
        for (int64_t i = 0; i < count; i++)
            narrow[i] = narrow_half(from[i]);
    }
}

__attribute__((target_clones("avx512f", "avx2", "default"))) static void round_brains(loose_bits *x, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        x[i] = round_brain(x[i]);
}

void dtype_round(dtype type, float *x, int64_t count) {
    if (type == DTYPE_BF16)
        round_brains((loose_bits *)x, count);
    for (int64_t i = 0; type == DTYPE_F16 && i < count; i++)
        x[i] = widen_half(narrow_half(x[i]));
}
