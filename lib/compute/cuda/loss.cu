#include <cfloat>

#include "compute/cuda/ptx.h"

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

    /* Logits from `column` on, of which those from `width` on are padding. */
    template <int N> DEVICE void absorb(pack<N> logits, int column, int width) {
        if (column + N > width)
            EACH_OF (N)
                logits.at[i] = column + i < width ? logits.at[i] : -INFINITY;
        float top = highest, added = 0;
        EACH_OF (N)
            top = fmaxf(top, logits.at[i]);
        if (top > highest) {
            EACH_OF (N)
                best = logits.at[N - 1 - i] == top ? column + N - 1 - i : best;
            sum *= __expf(highest - top);
            highest = top;
        }
        EACH_OF (N)
            added += __expf(logits.at[i] - top);
        sum += added;
    }

    DEVICE void merge_lanes() {
#pragma unroll
        for (int distance = WARP / 2; distance; distance /= 2) {
            const float other_highest = __shfl_xor_sync(ALL_LANES, highest, distance);
            const float other_sum = __shfl_xor_sync(ALL_LANES, sum, distance);
            merge(other_highest, other_sum, __shfl_xor_sync(ALL_LANES, best, distance));
        }
    }

    /* Every thread gets the same result. Once a kernel. */
    DEVICE void merge_block() {
        __shared__ softmax_statistics of_warps[WARP];
        merge_lanes();
        if (threadIdx.x % WARP == 0)
            of_warps[threadIdx.x / WARP] = {highest, sum, 0, best};
        __syncthreads();
        *this = {};
        if (threadIdx.x % WARP < blockDim.x / WARP) {
            const softmax_statistics of = of_warps[threadIdx.x % WARP];
            *this = {of.highest, of.sum, of.best};
        }
        merge_lanes();
        sum = __shfl_sync(ALL_LANES, sum, 0, WARP); /* a fused multiply-add rounds each lane's differently */
    }
};

/* What turns one row's logits into their gradient. */
struct row_gradient {
    float highest, share, scale;
    int width, label;

    DEVICE row_gradient(const softmax_grad_args &a, int64_t row, float row_highest, float sum)
        : highest(row_highest), share(a.scale / sum), scale(a.scale), width(static_cast<int>(a.of.width)),
          label(softmax_label_column(&a.of, row)) {}

    template <int N> DEVICE pack<N> of(pack<N> logits, int column) const {
        EACH_OF (N)
            logits.at[i] =
                i < width - column ? __expf(logits.at[i] - highest) * share - (i == label - column ? scale : 0) : 0;
        return logits;
    }
};

/* A block takes a row. With `kept` above 0 it goes on to the gradient: that many columns wait in shared memory, and any
 * more are the last that it read, which it finds in the cache. So device memory is read once. */
template <class T, int N> __global__ void __launch_bounds__(1024) softmax_kernel(const softmax_grad_args a, int kept) {
    constexpr int IN_FLIGHT = 4;
    T *row = reinterpret_cast<T *>(a.of.logits) + blockIdx.x * a.of.stride;
    auto *waiting = reinterpret_cast<stored<T, N> *>(dynamic_shared_memory());
    const int stride = static_cast<int>(a.of.stride), first = static_cast<int>(threadIdx.x) * N;
    const int step = static_cast<int>(blockDim.x) * N, label = softmax_label_column(&a.of, blockIdx.x);
    const float label_logit = threadIdx.x == 0 && label >= 0 ? widen(row[label]) : 0;
    running_softmax own;
    for (int start = first; start < stride; start += IN_FLIGHT * step) {
        stored<T, N> raw[IN_FLIGHT] = {};
        EACH_OF (IN_FLIGHT)
            if (start + i * step < stride)
                raw[i] = *reinterpret_cast<const stored<T, N> *>(row + start + i * step);
        EACH_OF (IN_FLIGHT) {
            const int column = start + i * step;
            if (column < kept)
                waiting[column / N] = raw[i];
            if (column < stride)
                own.absorb(load<T, N>(&raw[i], 0), column, static_cast<int>(a.of.width));
        }
    }
    own.merge_block();
    if (threadIdx.x == 0)
        a.of.statistics[blockIdx.x] = {own.highest, own.sum, label_logit, a.of.first + own.best};
    if (kept == 0)
        return;
    const row_gradient gradient(a, blockIdx.x, own.highest, own.sum);
    for (int column = kept + first; column < stride; column += step)
        store<T, N>(row, column, gradient.of(load<T, N>(row, column), column));
    for (int column = first; column < kept; column += step)
        store<T, N>(row, column, gradient.of(load<T, N>(waiting, column), column));
}

static void launch_softmax(const device *on, const softmax_grad_args &args, bool with_gradient) {
    with_access(on->activation_type, {{args.of.stride}, {args.of.logits}}, [&](auto chosen) {
        using A = decltype(chosen);
        using T = typename A::T;
        const unsigned warps = std::min(blocks_for(args.of.width, 4 * WARP * A::N), 32U);
        const size_t kept =
            with_gradient ? std::min(static_cast<size_t>(args.of.stride), limits_of(on).shared_bytes / sizeof(T)) : 0;
        launch(on, softmax_kernel<T, A::N>, {blocks_for(args.of.rows, 1), warps * WARP, kept * sizeof(T)}, args,
               static_cast<int>(kept));
    });
}

KERNEL(softmax_sums) {
    launch_softmax(on, {*args, 0}, false);
}

KERNEL(cross_entropy) {
    launch_softmax(on, *args, true);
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
        const row_gradient gradient(*this, row, of.statistics[row].highest, of.statistics[row].sum);
        const int64_t at = row * of.stride + column;
        store<T, N>(of.logits, at, gradient.of(load<T, N>(of.logits, at), static_cast<int>(column)));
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
