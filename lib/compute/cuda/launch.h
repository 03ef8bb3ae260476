/* What the kernels are made of: 16-byte accesses, sums in a fixed order, and the choice of types at launch. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "compute/cuda/common.h"

#define DEVICE __device__ __forceinline__

namespace cuda_plugin {

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffU;

using bf16 = __nv_bfloat16;
using fp16 = __half;
/* As fp16, for kernels that need smaller tiles on Turing. */
struct turing_fp16 : fp16 {};

DEVICE float widen(float x) {
    return x;
}

DEVICE float widen(bf16 x) {
    return __bfloat162float(x);
}

DEVICE float widen(fp16 x) {
    return __half2float(x);
}

template <class T> DEVICE T narrow(float x) {
    if constexpr (std::is_same_v<T, bf16>)
        return __float2bfloat16_rn(x);
    else if constexpr (std::is_base_of_v<fp16, T>)
        return T{__float2half_rn(x)};
    else
        return x;
}

DEVICE float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(fminf(-x, 80))); /* the fast division needs a divisor below 2^126 */
}

/* N elements as they lie in memory, and as floats in registers. */
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) stored { T at[N]; };

template <int N> struct pack { float at[N]; };

#define EACH_OF(N) _Pragma("unroll") for (int i = 0; i < (N); i++)

template <class T, int N> DEVICE pack<N> load(const void *array, int64_t index) {
    const stored<T, N> raw = *reinterpret_cast<const stored<T, N> *>(static_cast<const T *>(array) + index);
    pack<N> values;
    EACH_OF (N)
        values.at[i] = widen(raw.at[i]);
    return values;
}

template <class T, int N> DEVICE void store(void *array, int64_t index, const pack<N> &values) {
    stored<T, N> raw;
    EACH_OF (N)
        raw.at[i] = narrow<T>(values.at[i]);
    *reinterpret_cast<stored<T, N> *>(static_cast<T *>(array) + index) = raw;
}

template <class T> DEVICE float element(const void *array, int64_t index) {
    return load<T, 1>(array, index).at[0];
}

template <class T> DEVICE void set_element(void *array, int64_t index, float value) {
    store<T, 1>(array, index, {{value}});
}

DEVICE int lane() {
    return static_cast<int>(threadIdx.x % WARP);
}

/* Over `LANES` neighbouring lanes; each gets the result. The whole warp must call. */
template <int LANES = WARP, class T> DEVICE T lane_sum(T x) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    return x;
}

/* Over a block of one dimension; thread 0 gets the result. Once a kernel. */
template <class T> DEVICE T block_sum(T x) {
    __shared__ T of_warps[WARP];
    x = lane_sum(x);
    if (threadIdx.x % WARP == 0)
        of_warps[threadIdx.x / WARP] = x;
    __syncthreads();
    return threadIdx.x < WARP ? lane_sum(threadIdx.x < blockDim.x / WARP ? of_warps[threadIdx.x] : T()) : T();
}

DEVICE int64_t thread_in_grid() {
    return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

/* ---- On the host ---- */

inline unsigned blocks_for(int64_t count, int64_t each) {
    return static_cast<unsigned>(divide_up(count, each));
}

struct extents {
    dim3 grid, block;
    size_t shared_bytes = 0;
};

template <class... Parameters, class... Arguments>
void launch(const device *on, void (*kernel)(Parameters...), extents size, const Arguments &...arguments) {
    if (size.grid.x == 0 || size.grid.y == 0)
        return;
    /* With its static share, a block may pass the 48 KiB that it gets unasked. The limit is the kernel's and not the
     * launch's, so it never falls: a graph may hold a launch that needs more than this one. */
    if (size.shared_bytes > 32 << 10)
        CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  static_cast<int>(limits_of(on).shared_bytes)));
    cudaLaunchConfig_t config = {};
    config.gridDim = size.grid;
    config.blockDim = size.block;
    config.dynamicSmemBytes = size.shared_bytes;
    config.stream = main_stream(on);
    CUDA(cudaLaunchKernelEx(&config, kernel, arguments...));
}

/* An element type, and how many of them a thread moves at once. */
template <class Element, int COUNT> struct access {
    using T = Element;
    static constexpr int N = COUNT;
};

template <class Body> void with_type(dtype type, const Body &body) {
    if (type == DTYPE_F32)
        body(access<float, 4>());
    else if (type == DTYPE_BF16)
        body(access<bf16, 8>());
    else
        body(access<fp16, 8>());
}

/* What must be a multiple of 16 bytes for wide accesses. */
struct alignment {
    std::initializer_list<int64_t> counts; /* of elements */
    std::initializer_list<const void *> addresses;

    bool allows(int64_t elements) const {
        auto whole = [&](int64_t count) { return count % elements == 0; };
        auto aligned = [](const void *address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; };
        return std::all_of(counts.begin(), counts.end(), whole) &&
               std::all_of(addresses.begin(), addresses.end(), aligned);
    }
};

/* Calls `body` with the widest access that `needs` allows. */
template <class Body> void with_access(dtype type, const alignment &needs, const Body &body) {
    with_type(type, [&](auto wide) {
        using A = decltype(wide);
        if (needs.allows(A::N))
            body(wide);
        else
            body(access<typename A::T, 1>());
    });
}

/* A warp takes neighbouring packs of one row; a block, this many rows. */
constexpr int BLOCK_ROWS = 8;

/* Where a warp takes a whole run of elements, as in a norm. */
DEVICE int64_t run_of_warp() {
    return static_cast<int64_t>(blockIdx.x) * BLOCK_ROWS + threadIdx.y;
}

inline extents warp_for_each(int64_t runs) {
    return {blocks_for(runs, BLOCK_ROWS), dim3(WARP, BLOCK_ROWS)};
}

#define EACH_LANE_PACK(width) \
    _Pragma("unroll 2") for (int64_t column = threadIdx.x * N; column < (width); column += WARP * N)

template <class Op, class T, int N> __global__ void each_pack_kernel(const Op op, int64_t rows, int64_t width) {
    const int64_t row = static_cast<int64_t>(blockIdx.y) * BLOCK_ROWS + threadIdx.y, column = thread_in_grid() * N;
    for (int64_t at = row; at < rows && column < width; at += static_cast<int64_t>(gridDim.y) * BLOCK_ROWS)
        op.template apply<T, N>(at, column);
}

/* Runs op.apply<T, N>(row, column) on every pack of a matrix. */
template <class Op>
void each_pack(const device *on, dtype type, const Op &op, int64_t rows, int64_t width, const alignment &needs) {
    with_access(type, needs, [&](auto chosen) {
        using A = decltype(chosen);
        const dim3 grid(blocks_for(width, WARP * A::N), std::min(blocks_for(rows, BLOCK_ROWS), 65535U));
        launch(on, each_pack_kernel<Op, typename A::T, A::N>, {grid, dim3(WARP, BLOCK_ROWS)}, op, rows, width);
    });
}

template <class Op, class T, int N> __global__ void each_element_kernel(const Op op, int64_t count) {
    if (thread_in_grid() * N < count)
        op.template apply<T, N>(thread_in_grid() * N);
}

/* The same for a flat array: op.apply<T, N>(index). */
template <class Op>
void each_element(const device *on, dtype type, const Op &op, int64_t count, const alignment &needs) {
    with_access(type, needs, [&](auto chosen) {
        using A = decltype(chosen);
        launch(on, each_element_kernel<Op, typename A::T, A::N>, {blocks_for(count, 256 * A::N), 256}, op, count);
    });
}

} // namespace cuda_plugin
