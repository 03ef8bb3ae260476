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

static uint16_t narrow_brain(float value) {
    return isnan(value) ? 0x7fc0 : (uint16_t)shift_to_nearest_even((float_bits){value}.bits, 16);
}

void dtype_widen(dtype type, const void *from, float *to, int64_t count) {
    if (type == DTYPE_F32) {
        memcpy(to, from, (size_t)count * sizeof(float));
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        uint16_t narrow;
        memcpy(&narrow, (const char *)from + 2 * i, sizeof narrow);
        to[i] = type == DTYPE_F16 ? widen_half(narrow) : (float_bits){.bits = (uint32_t)narrow << 16}.value;
    }
}

void dtype_narrow(dtype type, const float *from, void *to, int64_t count) {
    if (type == DTYPE_F32) {
        memmove(to, from, (size_t)count * sizeof(float));
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        uint16_t narrow = type == DTYPE_F16 ? narrow_half(from[i]) : narrow_brain(from[i]);
        memcpy((char *)to + 2 * i, &narrow, sizeof narrow);
    }
}
