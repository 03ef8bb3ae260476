/* Stands in for CUDA's half, with the processor's own conversions. */
#pragma once

#include <cstdint>

struct __half {
    uint16_t bits;
};

/* The compilers' own F16C functions, since reading <immintrin.h> takes longer than the rest of a kernel's file. */
inline float __half2float(__half x) {
    using halves = short __attribute__((vector_size(16)));
    return __builtin_ia32_vcvtph2ps(halves{static_cast<short>(x.bits)})[0];
}

inline __half __float2half_rn(float x) {
    using floats = float __attribute__((vector_size(16)));
    return {static_cast<uint16_t>(__builtin_ia32_vcvtps2ph(floats{x}, 0)[0])};
}
