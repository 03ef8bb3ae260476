#include <cfloat>

#include "compute/cuda/launch.h"

namespace cuda_plugin {

/* The statistics of some columns. The floor is finite, so that a difference of two is never NaN. */
struct running_softmax {
    float highest = -FLT_MAX, sum = 0;
    int32_t best = 0;

    DEVICE void merge(float other_highest, float other_sum, int32_t other_best) {
        const float top = fmaxf(highest, other_highest);
        sum = sum * __expf(highest - top) + other_sum * __expf(other_highest - top);
        if (other_highest > highest || (other_highest == highest && other_best < best))
            best = other_best;
        highest = top;
    }

    DEVICE void merge_lanes() {
#pragma unroll
        for (int distance = WARP / 2; distance; distance /= 2) {
            const float other_highest = __shfl_xor_sync(ALL_LANES, highest, distance);
            const float other_sum = __shfl_xor_sync(ALL_LANES, sum, distance);
            merge(other_highest, other_sum, __shfl_xor_sync(ALL_LANES, best, distance));
        }
    }
};

/* A block takes a row, and reads it once. */
template <class T, int N> __global__ void softmax_sums_kernel(const softmax_sums_args a) {
    const int64_t start = blockIdx.x * a.stride;
    const int width = static_cast<int>(a.width);
    running_softmax own;
#pragma unroll 4
    for (int column = static_cast<int>(threadIdx.x) * N; column < width; column += static_cast<int>(blockDim.x) * N) {
        pack<N> logits = load<T, N>(a.logits, start + column);
        if (column + N > width)
            EACH_OF (N)
                logits.at[i] = column + i < width ? logits.at[i] : -INFINITY;
        float top = own.highest;
        EACH_OF (N)
            top = fmaxf(top, logits.at[i]);
        if (top > own.highest) {
            EACH_OF (N)
                own.best = logits.at[N - 1 - i] == top ? column + N - 1 - i : own.best;
            own.sum *= __expf(own.highest - top);
            own.highest = top;
        }
        float sum = 0;
        EACH_OF (N)
            sum += __expf(logits.at[i] - top);
        own.sum += sum;
    }
    __shared__ softmax_statistics of_warps[WARP];
    own.merge_lanes();
    if (threadIdx.x % WARP == 0)
        of_warps[threadIdx.x / WARP] = {own.highest, own.sum, 0, own.best};
    __syncthreads();
    if (threadIdx.x > 0)
        return;
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++)
        own.merge(of_warps[warp].highest, of_warps[warp].sum, of_warps[warp].best);
    const int32_t label = softmax_label_column(&a, blockIdx.x);
    a.statistics[blockIdx.x] = {own.highest, own.sum, label < 0 ? 0 : load<T, 1>(a.logits, start + label).at[0],
                                a.first + own.best};
}

KERNEL(softmax_sums) {
    with_access(on->activation_type, {{args->stride}, {args->logits}}, [&](auto chosen) {
        using A = decltype(chosen);
        const unsigned warps = std::min(blocks_for(args->width, 4 * WARP * A::N), 16U);
        launch(on, softmax_sums_kernel<typename A::T, A::N>, {blocks_for(args->rows, 1), warps * WARP}, *args);
    });
}

static __global__ void softmax_merge_kernel(const softmax_merge_args a) {
    const int64_t row = thread_in_grid();
    if (row >= a.rows)
        return;
    running_softmax whole;
    float label_logit = 0;
    for (int64_t part = 0; part < a.parts; part++) {
        const softmax_statistics of = a.of_parts[part * a.rows + row];
        whole.merge(of.highest, of.sum, of.best);
        label_logit += of.label_logit;
    }
    a.out[row] = {whole.highest, whole.sum, label_logit, whole.best};
}

KERNEL(softmax_merge) {
    constexpr unsigned THREADS = 128;
    launch(on, softmax_merge_kernel, {blocks_for(args->rows, THREADS), THREADS}, *args);
}

struct softmax_grad_op : softmax_grad_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const float highest = of.statistics[row].highest, share = scale / of.statistics[row].sum;
        const int live = static_cast<int>(of.width - column),
                  label = static_cast<int>(of.labels[row] - of.first - column);
        pack<N> logits = load<T, N>(of.logits, row * of.stride + column);
        EACH_OF (N)
            logits.at[i] = i < live ? __expf(logits.at[i] - highest) * share - (i == label ? scale : 0) : 0;
        store<T, N>(of.logits, row * of.stride + column, logits);
    }
};

KERNEL(softmax_grad) {
    each_pack(on, on->activation_type, softmax_grad_op{*args}, args->of.rows, args->of.stride,
              {{args->of.stride}, {args->of.logits}});
}

/* A warp takes a row. */
template <class T> __global__ void class_loss_kernel(const class_loss_args a) {
    const int64_t start = blockIdx.x * a.width, label = a.labels[blockIdx.x];
    const float label_logit = load<T, 1>(a.logits, start + label).at[0];
    const float spread = a.smoothing / static_cast<float>(a.width), kept = 1 - a.smoothing;
    running_softmax own;
    float total = 0;
    int32_t before = 0;
    for (int64_t column = threadIdx.x; column < a.width; column += WARP) {
        const float logit = load<T, 1>(a.logits, start + column).at[0];
        own.merge(logit, 1, 0);
        total += logit;
        before += class_precedes(logit, column, label_logit, label);
    }
    own.merge_lanes();
    total = lane_sum(total);
    before = lane_sum(before);
    if (threadIdx.x == 0)
        a.statistics[blockIdx.x] = {own.highest, own.sum, kept * label_logit + spread * total, before};
    for (int64_t column = threadIdx.x; a.logits_grad && column < a.width; column += WARP) {
        const float probability = __expf(load<T, 1>(a.logits, start + column).at[0] - own.highest) / own.sum;
        store<T, 1>(a.logits_grad, start + column, {(probability - spread - (column == label ? kept : 0)) * a.scale});
    }
}

KERNEL(class_loss) {
    with_type(on->activation_type, [&](auto chosen) {
        launch(on, class_loss_kernel<typename decltype(chosen)::T>, {blocks_for(args->rows, 1), WARP}, *args);
    });
}

} // namespace cuda_plugin
