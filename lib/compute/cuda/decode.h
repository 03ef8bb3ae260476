/* Decoding 4-bit weights. */
#pragma once

#include "compute/cuda/launch.h"
#include "formats/quantized/four_bit.h"

namespace cuda_plugin {

/* N weights from `index` on, which is a multiple of N. */
template <int N> DEVICE pack<N> decode(dtype type, const void *array, int64_t index) {
    const four_bit_run run = four_bit_run_at(type, array, index);
    const float *levels = four_bit_levels(type);
    const uint8_t *codes = run.codes + (index & (FOUR_BIT_RUN_BYTES - 1));
    const int shift = index & FOUR_BIT_RUN_BYTES ? 4 : 0;
    pack<N> weights;
    if (N >= 4 && type != DTYPE_MXFP4) {
        EACH_OF (N)
            weights.at[i] = levels[reinterpret_cast<const uint32_t *>(codes)[i / 4] >> (i % 4 * 8 + shift) & 15];
    } else {
        EACH_OF (N)
            weights.at[i] = levels[codes[i] >> shift & 15];
    }
    EACH_OF (N)
        weights.at[i] *= run.scale;
    return weights;
}

/* matmul for a b of another type than the activations. Returns false, and does nothing, unless it suits the shape. */
bool multiply_few_rows(device *on, const matmul_args &args);

} // namespace cuda_plugin
