/* Stands in for CUDA's half, with the processor's own conversions. */
#pragma once

#include <immintrin.h>

#include <cstdint>

struct __half {
    uint16_t bits;
};

inline float __half2float(__half x) {
    return _cvtsh_ss(x.bits);
}

inline __half __float2half_rn(float x) {
    return {_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)};
}
