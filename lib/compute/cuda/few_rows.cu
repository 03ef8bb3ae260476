/* matmul for the few rows of generation, where the weights are narrower than the activations. cuBLASLt would need them
 * widened in memory first, which is most of the work. Here a warp reads one column's weights once, for all rows. */
#include "compute/cuda/decode.h"

namespace cuda_plugin {

constexpr int MOST_ROWS = 8, TERMS = 8; /* the second is what a lane takes at once */

template <class T> DEVICE pack<TERMS> load_weights(const matmul_args &a, int64_t index) {
    if (!dtype_is_four_bit(a.b_type))
        return a.b_type == DTYPE_BF16 ? load<bf16, TERMS>(a.b.data, index) : load<fp16, TERMS>(a.b.data, index);
    pack<TERMS> weights = decode<TERMS>(a.b_type, a.b.data, index);
    EACH_OF (TERMS)
        weights.at[i] = widen(narrow<T>(weights.at[i]));
    return weights;
}

template <class T> DEVICE void store_result(const matmul_args &a, int64_t at, float value) {
    set_element<T>(a.out, at, a.addend ? value + element<T>(a.addend, at) : value);
}

template <class T> __global__ void few_rows_kernel(const matmul_args a) {
    const int64_t column = run_of_warp();
    if (column >= a.n)
        return;
    pack<MOST_ROWS> sums = {};
#pragma unroll 2
    for (int64_t p = threadIdx.x * TERMS; p < a.k; p += WARP * TERMS) {
        const pack<TERMS> weights = load_weights<T>(a, column * a.b.stride + p);
#pragma unroll
        for (int row = 0; row < MOST_ROWS; row++) {
            if (row >= a.m)
                continue;
            const pack<TERMS> x = load<T, TERMS>(a.a.data, row * a.a.stride + p);
            EACH_OF (TERMS)
                sums.at[row] += x.at[i] * weights.at[i];
        }
    }
    float own = 0; /* lane r stores row r */
    EACH_OF (MOST_ROWS) {
        const float sum = i < a.m ? lane_sum(sums.at[i]) : 0;
        own = i == lane() ? sum : own;
    }
    own = own * a.factor + (a.bias ? a.bias[column] : 0);
    if (lane() < a.m && a.float_out)
        store_result<float>(a, lane() * a.out_stride + column, own);
    else if (lane() < a.m)
        store_result<T>(a, lane() * a.out_stride + column, own);
}

bool multiply_few_rows(device *on, const matmul_args &args) {
    const alignment needs = {{args.k, args.a.stride, args.b.stride}, {args.a.data, args.b.data}};
    if (args.m > MOST_ROWS || args.a.transposed || !args.b.transposed || !needs.allows(TERMS))
        return false;
    with_type(on->activation_type, [&](auto chosen) {
        launch(on, few_rows_kernel<typename decltype(chosen)::T>, warp_for_each(args.n), args);
    });
    device_note_call(on, PATH_MATMUL_OWN);
    return true;
}

} // namespace cuda_plugin
