#include <cfloat>

#include "compute/cuda/ptx.h"

namespace cuda_plugin {

/* A model without a cap gets kernels without its code, which would cost registers. */
template <bool CAPPED> struct logit_cap {
    float cap, inverse;

    DEVICE explicit logit_cap(float limit) : cap(limit), inverse(CAPPED ? 1 / limit : 0) {}

    DEVICE float of(float logit) const { return CAPPED ? cap * tanhf(logit * inverse) : logit; }

    template <int N> DEVICE pack<N> of(pack<N> logits) const {
        EACH_OF (N)
            logits.at[i] = of(logits.at[i]);
        return logits;
    }

    /* The gradient of a logit, from that of its capped value. */
    DEVICE float backward(float grad, float capped) const {
        return CAPPED ? grad * (1 - capped * inverse * capped * inverse) : grad;
    }
};

/* The statistics of some columns. The floor is finite, so that a difference of two is never NaN. */
struct running_softmax {
    float highest = -FLT_MAX, sum = 0;

    DEVICE void merge(float other_highest, float other_sum) {
        const float top = fmaxf(highest, other_highest);
        sum = sum * __expf(highest - top) + other_sum * __expf(other_highest - top);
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
            merge(other_highest, __shfl_xor_sync(ALL_LANES, sum, distance));
        }
    }

    /* Every thread gets the same result. Once a kernel. */
    DEVICE void merge_block() {
        __shared__ float highest_of_warps[WARP], sum_of_warps[WARP];
        merge_lanes();
        if (threadIdx.x % WARP == 0)
            highest_of_warps[threadIdx.x / WARP] = highest, sum_of_warps[threadIdx.x / WARP] = sum;
        __syncthreads();
        *this = {};
        if (threadIdx.x % WARP < blockDim.x / WARP)
            *this = {highest_of_warps[threadIdx.x % WARP], sum_of_warps[threadIdx.x % WARP]};
        merge_lanes();
        sum = __shfl_sync(ALL_LANES, sum, 0, WARP); /* a fused multiply-add rounds each lane's differently */
    }
};

/* What only smoothing and ranking ask of some columns: their sum, and how many of them precede the label's. */
struct label_sums {
    float total = 0;
    int32_t rank = 0;

    template <int N> DEVICE void absorb(pack<N> logits, int column, int width, float label_logit, int label) {
        EACH_OF (N)
            if (column + i < width) {
                total += logits.at[i];
                rank += softmax_precedes(logits.at[i], column + i, label_logit, label);
            }
    }
};

/* What turns one row's logits into their gradient. */
template <bool CAPPED> struct row_gradient {
    logit_cap<CAPPED> cap;
    float highest, share, of_label, of_others;
    int width, label;

    DEVICE row_gradient(const softmax_grad_args &a, int64_t row, float row_highest, float sum)
        : cap(a.of.cap), highest(row_highest), width(static_cast<int>(a.of.width)),
          label(softmax_label_column(&a.of, row)) {
        const float scale = softmax_row_scale(&a, row);
        share = scale / sum;
        of_others = scale * softmax_spread(&a.of);
        of_label = scale * (1 - a.of.smoothing) + of_others;
    }

    template <int N> DEVICE pack<N> of(pack<N> logits, int column) const {
        EACH_OF (N) {
            const float wanted = i == label - column ? of_label : of_others, logit = cap.of(logits.at[i]);
            logits.at[i] = i < width - column ? cap.backward(__expf(logit - highest) * share - wanted, logit) : 0;
        }
        return logits;
    }
};

/* A block takes a row. With `kept` above 0 it goes on to the gradient: that many columns wait in shared memory, and any
 * more are the last that it read, which it finds in the cache. So device memory is read once. */
template <class T, int N, bool CAPPED>
__global__ void __launch_bounds__(1024) softmax_kernel(const softmax_grad_args a, int kept) {
    constexpr int IN_FLIGHT = 4;
    T *row = reinterpret_cast<T *>(a.of.logits) + blockIdx.x * a.of.stride;
    auto *waiting = reinterpret_cast<stored<T, N> *>(dynamic_shared_memory());
    const int stride = static_cast<int>(a.of.stride), first = static_cast<int>(threadIdx.x) * N;
    const int step = static_cast<int>(blockDim.x) * N, label = softmax_label_column(&a.of, blockIdx.x);
    const int width = static_cast<int>(a.of.width);
    const bool needs_label_sums = a.of.smoothing > 0 || a.of.ranks_labels;
    const logit_cap<CAPPED> cap(a.of.cap);
    float label_logit = (threadIdx.x == 0 || a.of.ranks_labels) && label >= 0 ? cap.of(widen(row[label])) : 0;
    running_softmax own;
    label_sums more;
    for (int start = first; start < stride; start += IN_FLIGHT * step) {
        stored<T, N> raw[IN_FLIGHT] = {};
        EACH_OF (IN_FLIGHT)
            if (start + i * step < stride)
                raw[i] = *reinterpret_cast<const stored<T, N> *>(row + start + i * step);
        EACH_OF (IN_FLIGHT) {
            const int column = start + i * step;
            if (column < kept)
                waiting[column / N] = raw[i];
            const pack<N> logits = cap.of(load<T, N>(&raw[i], 0));
            if (column < stride)
                own.absorb(logits, column, width);
            if (needs_label_sums)
                more.absorb(logits, column, width, label_logit, label);
        }
    }
    own.merge_block();
    if (a.of.smoothing > 0)
        label_logit = (1 - a.of.smoothing) * label_logit + softmax_spread(&a.of) * block_sum(more.total);
    const int32_t rank = a.of.ranks_labels ? block_sum(more.rank) : 0;
    if (threadIdx.x == 0)
        a.of.statistics[blockIdx.x] = {own.highest, own.sum, label_logit, rank};
    if (kept == 0)
        return;
    const row_gradient<CAPPED> gradient(a, blockIdx.x, own.highest, own.sum);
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
        launch(on, args.of.cap != 0 ? softmax_kernel<T, A::N, true> : softmax_kernel<T, A::N, false>,
               {blocks_for(args.of.rows, 1), warps * WARP, kept * sizeof(T)}, args, static_cast<int>(kept));
    });
}

KERNEL(softmax_sums) {
    launch_softmax(on, {*args, 0, nullptr}, false);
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
        whole.merge(of.highest, of.sum);
        label_logit += of.label_logit;
    }
    a.out[row] = {whole.highest, whole.sum, label_logit, 0};
}

KERNEL(softmax_merge) {
    constexpr unsigned THREADS = 128;
    launch(on, softmax_merge_kernel, {blocks_for(args->rows, THREADS), THREADS}, *args);
}

template <bool CAPPED> struct softmax_grad_op : softmax_grad_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const row_gradient<CAPPED> gradient(*this, row, of.statistics[row].highest, of.statistics[row].sum);
        const int64_t at = row * of.stride + column;
        store<T, N>(of.logits, at, gradient.of(load<T, N>(of.logits, at), static_cast<int>(column)));
    }
};

KERNEL(softmax_grad) {
    const alignment needs = {{args->of.stride}, {args->of.logits}};
    if (args->of.cap != 0)
        each_pack(on, on->activation_type, softmax_grad_op<true>{*args}, args->of.rows, args->of.stride, needs);
    else
        each_pack(on, on->activation_type, softmax_grad_op<false>{*args}, args->of.rows, args->of.stride, needs);
}

static __global__ void soft_cap_kernel(const soft_cap_args a) {
    if (thread_in_grid() < a.count)
        a.x[thread_in_grid()] = logit_cap<true>(a.cap).of(a.x[thread_in_grid()]);
}

KERNEL(soft_cap) {
    constexpr unsigned THREADS = 256;
    launch(on, soft_cap_kernel, {blocks_for(args->count, THREADS), THREADS}, *args);
}

struct value_loss_op : value_loss_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t at = row * stride + column, real = tokens[row] < 0 ? 0 : width;
        pack<N> values = load<T, N>(logits, at);
        EACH_OF (N) {
            const float logit = values.at[i];
            values.at[i] = 0;
            if (column + i < real) {
                const float goal = wanted[row * width + column + i];
                outputs[row * width + column + i] = logit;
                values.at[i] = scale * (kind == LOSS_BINARY ? sigmoid(logit) - goal : 2 * (logit - goal));
            }
        }
        if (with_gradient)
            store<T, N>(logits, at, values);
    }
};

KERNEL(value_loss) {
    each_pack(on, on->activation_type, value_loss_op{*args}, args->rows, args->stride,
              {{args->stride}, {args->logits}});
}

/* The best of some columns. It starts as a NaN in column 0, which is the answer for a row of them. */
struct best_column {
    float logit = NAN;
    int column = 0;

    DEVICE void offer(float other, int other_column) {
        const bool is_number = other == other;
        if (is_number && (!(logit >= other) || (logit == other && other_column < column)))
            logit = other, column = other_column;
    }
};

template <class T> __global__ void argmax_kernel(const argmax_args a) {
    const int64_t row = run_of_warp();
    if (row >= a.rows)
        return;
    best_column best;
    for (int column = lane(); column < a.width; column += WARP)
        best.offer(element<T>(a.logits, row * a.stride + column), column);
#pragma unroll
    for (int distance = WARP / 2; distance; distance /= 2) {
        const float other = __shfl_xor_sync(ALL_LANES, best.logit, distance);
        best.offer(other, __shfl_xor_sync(ALL_LANES, best.column, distance));
    }
    if (lane() == 0)
        a.out[row] = best.column;
}

KERNEL(argmax) {
    with_type(on->activation_type, [&](auto chosen) {
        launch(on, argmax_kernel<typename decltype(chosen)::T>, warp_for_each(args->rows), *args);
    });
}

/* A thread takes a few columns of one record. */
struct record_mean_op : record_mean_args {
    template <class T, int N> DEVICE void apply(int64_t at) const {
        const int64_t record = at / width, column = at - record * width, first = offsets[record],
                      end = offsets[record + 1];
        pack<N> sums{};
        for (int64_t row = first; row < end; row++) {
            const pack<N> values = load<T, N>(x, row * width + column);
            EACH_OF (N)
                sums.at[i] += values.at[i];
        }
        EACH_OF (N)
            sums.at[i] /= static_cast<float>(end - first);
        for (int64_t row = first; row < end; row++)
            store<T, N>(out, row * width + column, sums);
    }
};

KERNEL(record_mean) {
    each_element(on, on->activation_type, record_mean_op{*args}, args->records * args->width,
                 {{args->width}, {args->x, args->out}});
}

} // namespace cuda_plugin
