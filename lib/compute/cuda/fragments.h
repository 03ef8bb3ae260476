/* A warp's products, for 16 rows, lie in registers as the tensor cores leave them: of each 8 columns, a lane holds two
 * neighbours in row lane / 4, and the two that lie 8 rows further down. Under fp32 plain arithmetic fills the same
 * layout. */
#pragma once

#include "compute/cuda/ptx.h"

namespace cuda_plugin {

constexpr int WARP_ROWS = 16;
constexpr float LOG2_E = 1.4426950408889634F, LN_2 = 0.6931471805599453F;

template <int COLUMNS> struct fragment { float at[COLUMNS / 8][4]; };

#define EACH_IN_FRAGMENT(COLUMNS) \
    _Pragma("unroll") for (int part = 0; part < (COLUMNS) / 8; part++) _Pragma("unroll") for (int e = 0; e < 4; e++)

DEVICE int warp_first_row() {
    return static_cast<int>(threadIdx.x / WARP) * WARP_ROWS;
}

/* Where element e of a fragment's part lies among the warp's rows and the columns. */
DEVICE int fragment_row(int e) {
    return lane() / 4 + e / 2 * 8;
}

DEVICE int fragment_column(int part, int e) {
    return part * 8 + lane() % 4 * 2 + e % 2;
}

template <class T> DEVICE void store_pair(T *to, float low, float high) {
    if constexpr (std::is_same_v<T, float>)
        store<float, 2>(to, 0, {{low, high}});
    else
        *reinterpret_cast<uint32_t *>(to) = narrow_pair<T>(low, high);
}

DEVICE void await_tiles() {
    finish_copies();
    __syncthreads();
}

} // namespace cuda_plugin
