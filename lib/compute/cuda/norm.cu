/* A warp takes one run. Its later passes find the run in the cache, so memory is read once. The residual needs no pass
 * of its own: forward it is the addend here or in the matmul before, and backward it is `accumulate` here. */
#include "compute/cuda/column_sums.h"

namespace cuda_plugin {

DEVICE int64_t run_start(const norm_shape &shape, int64_t run) {
    if (shape.groups == 1) /* spares the usual case a 64-bit division */
        return run * shape.stride;
    return run / shape.groups * shape.stride + run % shape.groups * shape.width;
}

template <class T, int N> DEVICE pack<N> load_normalized(const void *x, int64_t index, norm_statistics of) {
    pack<N> values = load<T, N>(x, index);
    EACH_OF (N)
        values.at[i] = (values.at[i] - of.mean) * of.inverse_deviation;
    return values;
}

/* What the normalised values are multiplied by. */
template <int N> DEVICE pack<N> load_gain(const norm_shape &shape, const float *weight, int64_t column) {
    pack<N> gain = weight ? load<float, N>(weight, column) : pack<N>{};
    const float offset = shape.offset || !weight ? 1 : 0;
    EACH_OF (N)
        gain.at[i] += offset;
    return gain;
}

template <class T, int N> __global__ void normalize_kernel(const normalize_args a) {
    const int64_t run = run_of_warp(), width = a.shape.width;
    if (run >= a.shape.rows * a.shape.groups)
        return;
    const int64_t start = run_start(a.shape, run);
    norm_statistics of = {0, 1};
    if (a.shape.centred) {
        float sum = 0;
        EACH_LANE_PACK (width) {
            const pack<N> values = load<T, N>(a.x, start + column);
            EACH_OF (N)
                sum += values.at[i];
        }
        of.mean = lane_sum(sum) / static_cast<float>(width);
    }
    float squares = 0;
    EACH_LANE_PACK (a.whole.sums ? 0 : width) {
        const pack<N> centred = load_normalized<T, N>(a.x, start + column, of);
        EACH_OF (N)
            squares += centred.at[i] * centred.at[i];
    }
    const float variance = a.whole.sums ? a.whole.sums[run] / static_cast<float>(a.whole.width)
                                        : lane_sum(squares) / static_cast<float>(width);
    of.inverse_deviation = 1 / sqrtf(variance + a.epsilon);
    if (threadIdx.x == 0)
        a.statistics[run] = of;
    EACH_LANE_PACK (width) {
        pack<N> values = load_normalized<T, N>(a.x, start + column, of);
        const pack<N> weight = load_gain<N>(a.shape, a.weight, column),
                      bias = a.bias ? load<float, N>(a.bias, column) : pack<N>{};
        EACH_OF (N)
            values.at[i] = values.at[i] * weight.at[i] + bias.at[i];
        if (a.addend) {
            const pack<N> addend = load<T, N>(a.addend, start + column);
            EACH_OF (N)
                values.at[i] += addend.at[i];
        }
        store<T, N>(a.out, start + column, values);
    }
}

KERNEL(normalize) {
    const norm_shape &shape = args->shape;
    with_access(on->activation_type,
                {{shape.width, shape.stride}, {args->x, args->weight, args->bias, args->addend, args->out}},
                [&](auto chosen) {
                    using A = decltype(chosen);
                    launch(on, normalize_kernel<typename A::T, A::N>, warp_for_each(shape.rows * shape.groups), *args);
                });
}

template <class T, int N, class Args> DEVICE pack<N> weighted_grad(const Args &a, int64_t start, int64_t column) {
    pack<N> grad = load<T, N>(a.out_grad, start + column);
    const pack<N> weight = load_gain<N>(a.shape, a.weight, column);
    EACH_OF (N)
        grad.at[i] *= weight.at[i];
    return grad;
}

template <class T, int N> __global__ void norm_sums_kernel(const norm_sums_args a) {
    const int64_t run = run_of_warp();
    if (run >= a.shape.rows * a.shape.groups)
        return;
    const int64_t start = run_start(a.shape, run);
    float sum = 0;
    EACH_LANE_PACK (a.shape.width) {
        const pack<N> x = load<T, N>(a.x, start + column),
                      other = a.out_grad ? weighted_grad<T, N>(a, start, column) : x;
        EACH_OF (N)
            sum += x.at[i] * other.at[i];
    }
    sum = lane_sum(sum);
    if (threadIdx.x == 0)
        a.out[run] = sum;
}

KERNEL(norm_sums) {
    const norm_shape &shape = args->shape;
    const alignment needs = {{shape.width, shape.stride}, {args->x, args->weight, args->out_grad}};
    with_access(on->activation_type, needs, [&](auto chosen) {
        using A = decltype(chosen);
        launch(on, norm_sums_kernel<typename A::T, A::N>, warp_for_each(shape.rows * shape.groups), *args);
    });
}

template <class T, int N> __global__ void normalize_grad_kernel(const normalize_grad_args a) {
    const int64_t run = run_of_warp(), width = a.shape.width;
    if (run >= a.shape.rows * a.shape.groups)
        return;
    const int64_t start = run_start(a.shape, run);
    const norm_statistics of = a.statistics[run];
    float along = 0, sum = 0;
    EACH_LANE_PACK (a.whole.sums ? 0 : width) {
        const pack<N> grad = weighted_grad<T, N>(a, start, column), x = load_normalized<T, N>(a.x, start + column, of);
        EACH_OF (N) {
            along += grad.at[i] * x.at[i];
            sum += grad.at[i];
        }
    }
    const float pull = a.whole.sums ? a.whole.sums[run] * of.inverse_deviation / static_cast<float>(a.whole.width)
                                    : lane_sum(along) / static_cast<float>(width);
    const float mean = a.shape.centred ? lane_sum(sum) / static_cast<float>(width) : 0;
    EACH_LANE_PACK (width) {
        const pack<N> grad = weighted_grad<T, N>(a, start, column), x = load_normalized<T, N>(a.x, start + column, of);
        pack<N> result = a.accumulate ? load<T, N>(a.x_grad, start + column) : pack<N>{};
        EACH_OF (N)
            result.at[i] += (grad.at[i] - mean - x.at[i] * pull) * of.inverse_deviation;
        store<T, N>(a.x_grad, start + column, result);
    }
}

struct weight_terms : normalize_grad_args {
    template <class T, int N> DEVICE pack<N> at(int64_t run, int64_t column) const {
        const int64_t index = run_start(shape, run) + column;
        const pack<N> grad = load<T, N>(out_grad, index);
        pack<N> term = load_normalized<T, N>(x, index, statistics[run]);
        EACH_OF (N)
            term.at[i] *= grad.at[i];
        return term;
    }
};

KERNEL(normalize_grad) {
    const norm_shape &shape = args->shape;
    const alignment needs = {{shape.width, shape.stride}, {args->x, args->weight, args->out_grad, args->x_grad}};
    with_access(on->activation_type, needs, [&](auto chosen) {
        using A = decltype(chosen);
        launch(on, normalize_grad_kernel<typename A::T, A::N>, warp_for_each(shape.rows * shape.groups), *args);
    });
    if (args->weight_grad)
        add_column_sums(on, weight_terms{*args}, shape.rows * shape.groups, shape.width, args->factor,
                        args->weight_grad, needs);
}

} // namespace cuda_plugin
