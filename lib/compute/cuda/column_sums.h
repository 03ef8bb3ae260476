/* Sums down the columns of a matrix without atomics: blocks leave partial sums, and a second kernel adds them. */
#pragma once

#include "compute/cuda/launch.h"

namespace cuda_plugin {

/* Adds up the packs of a block's warps, in order; the first warp gets the result. */
template <int N> DEVICE pack<N> sum_over_warps(pack<N> own) {
    __shared__ float sums[BLOCK_ROWS][N][WARP];
    EACH_OF (N)
        sums[threadIdx.y][i][threadIdx.x] = own.at[i];
    __syncthreads();
    for (int warp = 1; warp < BLOCK_ROWS && threadIdx.y == 0; warp++)
        EACH_OF (N)
            own.at[i] += sums[warp][i][threadIdx.x];
    return own;
}

template <class Terms, class T, int N>
__global__ void partial_sums_kernel(const Terms terms, int64_t rows, int64_t width, float *partial) {
    const int64_t column = thread_in_grid() * N;
    pack<N> sum = {};
#pragma unroll 4
    for (int64_t row = blockIdx.y * BLOCK_ROWS + threadIdx.y; row < (column < width ? rows : 0);
         row += gridDim.y * BLOCK_ROWS) {
        const pack<N> term = terms.template at<T, N>(row, column);
        EACH_OF (N)
            sum.at[i] += term.at[i];
    }
    sum = sum_over_warps(sum);
    if (threadIdx.y == 0 && column < width)
        store<float, N>(partial, blockIdx.y * width + column, sum);
}

[[maybe_unused]] static __global__ void add_partial_sums_kernel(const float *partial, int64_t parts, int64_t width,
                                                                float factor, float *out) {
    const int64_t column = thread_in_grid();
    pack<1> sum = {};
#pragma unroll 4
    for (int64_t part = threadIdx.y; part < (column < width ? parts : 0); part += BLOCK_ROWS)
        sum.at[0] += partial[part * width + column];
    sum = sum_over_warps(sum);
    if (threadIdx.y == 0 && column < width)
        out[column] += sum.at[0] * factor;
}

/* out[column] += factor * the sum over the rows of terms.at<T, N>(row, column). */
template <class Terms>
void add_column_sums(const device *on, const Terms &terms, int64_t rows, int64_t width, float factor, float *out,
                     const alignment &needs) {
    const int64_t most_parts = 256, least_rows = 4 * BLOCK_ROWS;
    const int64_t parts = std::min(
        {most_parts, divide_up(rows, least_rows), SCRATCH_BYTES / (width * static_cast<int64_t>(sizeof(float)))});
    CHECK(parts > 0 || rows == 0);
    const dim3 block(WARP, BLOCK_ROWS);
    with_access(on->activation_type, needs, [&](auto chosen) {
        using A = decltype(chosen);
        const dim3 grid(blocks_for(width, WARP * A::N), static_cast<unsigned>(parts));
        launch(on, partial_sums_kernel<Terms, typename A::T, A::N>, {grid, block}, terms, rows, width,
               scratch<float>(on));
    });
    launch(on, add_partial_sums_kernel, {blocks_for(width, WARP), block}, scratch<float>(on), parts, width, factor,
           out);
}

} // namespace cuda_plugin
