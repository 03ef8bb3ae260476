/* A warp takes one head of one row, a *run*. Its second pass finds the run in the cache. */
#include "compute/cuda/column_sums.h"

namespace cuda_plugin {

DEVICE int64_t gates_start(const gated_heads &of, int64_t run) {
    return run / of.heads * of.gate_stride + run % of.heads * of.width;
}

template <class T, int N> __global__ void gated_norm_kernel(const gated_norm_args a) {
    const gated_heads &of = a.of;
    const int64_t run = run_of_warp(), start = run * of.width, gates_at = gates_start(of, run);
    if (run >= of.rows * of.heads)
        return;
    float squares = 0;
    EACH_LANE_PACK (of.width) {
        const pack<N> x = load<T, N>(of.x, start + column);
        EACH_OF (N)
            squares += x.at[i] * x.at[i];
    }
    const float inverse_rms = 1 / sqrtf(lane_sum(squares) / static_cast<float>(of.width) + a.epsilon);
    if (threadIdx.x == 0)
        of.inverse_rms[run] = inverse_rms;
    EACH_LANE_PACK (of.width) {
        pack<N> values = load<T, N>(of.x, start + column);
        const pack<N> gates = load<T, N>(of.gates, gates_at + column), weight = load<float, N>(of.weight, column);
        EACH_OF (N)
            values.at[i] *= inverse_rms * weight.at[i] * gates.at[i] * sigmoid(gates.at[i]);
        store<T, N>(a.out, start + column, values);
    }
}

KERNEL(gated_norm) {
    const gated_heads &of = args->of;
    with_access(on->activation_type, {{of.width, of.gate_stride}, {of.x, of.gates, of.weight, args->out}},
                [&](auto chosen) {
                    using A = decltype(chosen);
                    launch(on, gated_norm_kernel<typename A::T, A::N>, warp_for_each(of.rows * of.heads), *args);
                });
}

struct gated_weight_terms : gated_norm_grad_args {
    template <class T, int N> DEVICE pack<N> at(int64_t run, int64_t column) const {
        pack<N> term = load<T, N>(grad, run * of.width + column);
        const pack<N> x = load<T, N>(of.x, run * of.width + column),
                      gates = load<T, N>(of.gates, gates_start(of, run) + column);
        EACH_OF (N)
            term.at[i] *= gates.at[i] * sigmoid(gates.at[i]) * x.at[i] * of.inverse_rms[run];
        return term;
    }
};

template <class T, int N> __global__ void gated_norm_grad_kernel(const gated_weight_terms a) {
    const gated_heads &of = a.of;
    const int64_t run = run_of_warp(), start = run * of.width, gates_at = gates_start(of, run);
    if (run >= of.rows * of.heads)
        return;
    float along = 0;
    EACH_LANE_PACK (of.width) {
        const pack<N> term = a.template at<T, N>(run, column), weight = load<float, N>(of.weight, column);
        EACH_OF (N)
            along += term.at[i] * weight.at[i];
    }
    const float pull = lane_sum(along) / static_cast<float>(of.width), inverse_rms = of.inverse_rms[run];
    EACH_LANE_PACK (of.width) {
        pack<N> grad = load<T, N>(a.grad, start + column), gates = load<T, N>(of.gates, gates_at + column);
        const pack<N> x = load<T, N>(of.x, start + column), weight = load<float, N>(of.weight, column);
        EACH_OF (N) {
            const float gate = gates.at[i], open = sigmoid(gate), unit = x.at[i] * inverse_rms;
            const float passed = grad.at[i] * weight.at[i] * open;
            gates.at[i] = passed * unit * (1 + gate * (1 - open));
            grad.at[i] = (passed * gate - unit * pull) * inverse_rms;
        }
        store<T, N>(a.gates_grad, gates_at + column, gates);
        store<T, N>(a.grad, start + column, grad);
    }
}

KERNEL(gated_norm_grad) {
    const gated_heads &of = args->of;
    const gated_weight_terms terms{*args};
    const alignment needs = {{of.width, of.gate_stride}, {of.x, of.gates, of.weight, args->grad, args->gates_grad}};
    if (args->weight_grad) /* first, since it needs the result's gradient */
        add_column_sums(on, terms, of.rows * of.heads, of.width, args->factor, args->weight_grad, needs);
    with_access(on->activation_type, needs, [&](auto chosen) {
        using A = decltype(chosen);
        launch(on, gated_norm_grad_kernel<typename A::T, A::N>, warp_for_each(of.rows * of.heads), terms);
    });
}

} // namespace cuda_plugin
