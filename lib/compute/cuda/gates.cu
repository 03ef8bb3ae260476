#include "compute/cuda/launch.h"

namespace cuda_plugin {

DEVICE float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(fminf(-x, 80))); /* the fast division needs a divisor below 2^126 */
}

constexpr float LINEAR = GELU_LINEAR, CUBIC = GELU_CUBIC;

/* sigmoid(f(x)), with the f of gate_kind. */
template <gate_kind KIND> DEVICE float opening(float x) {
    return sigmoid(KIND == GATE_GELU ? x * (LINEAR + CUBIC * x * x) : x);
}

/* The derivative of x * open, divided by open. */
template <gate_kind KIND> DEVICE float relative_slope(float x, float open) {
    return KIND == GATE_GELU ? 1 + x * (1 - open) * (LINEAR + 3 * CUBIC * x * x) : 1 + x * (1 - open);
}

template <gate_kind KIND> struct gate_op : gate_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t at = gate_inputs(KIND) * row * width + column;
        pack<N> values = load<T, N>(x, at);
        EACH_OF (N)
            values.at[i] *= opening<KIND>(values.at[i]);
        if (gate_inputs(KIND) == 2) {
            const pack<N> up = load<T, N>(x, at + width);
            EACH_OF (N)
                values.at[i] *= up.at[i];
        }
        store<T, N>(out, row * width + column, values);
    }
};

template <gate_kind KIND> struct gate_grad_op : gate_grad_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t at = gate_inputs(KIND) * row * width + column;
        const pack<N> values = load<T, N>(x, at);
        pack<N> grad = load<T, N>(out_grad, row * width + column);
        if (gate_inputs(KIND) == 2) {
            pack<N> up = load<T, N>(x, at + width);
            EACH_OF (N) {
                const float open = opening<KIND>(values.at[i]), passed = grad.at[i] * open;
                grad.at[i] = passed * up.at[i] * relative_slope<KIND>(values.at[i], open);
                up.at[i] = passed * values.at[i];
            }
            store<T, N>(x_grad, at + width, up);
        } else {
            EACH_OF (N) {
                const float open = opening<KIND>(values.at[i]);
                grad.at[i] *= open * relative_slope<KIND>(values.at[i], open);
            }
        }
        store<T, N>(x_grad, at, grad);
    }
};

/* Each kind is compiled by itself, so that none pays for another's registers. */
template <template <gate_kind> class Op, class Args>
void launch_kind(const device *on, const Args &args, const alignment &needs) {
    static_assert(GATE_KINDS == 2, "launch the new kind here");
    if (args.kind == GATE_SWIGLU)
        each_pack(on, on->activation_type, Op<GATE_SWIGLU>{args}, args.rows, args.width, needs);
    else
        each_pack(on, on->activation_type, Op<GATE_GELU>{args}, args.rows, args.width, needs);
}

KERNEL(gate) {
    launch_kind<gate_op>(on, *args, {{args->width}, {args->x, args->out}});
}

KERNEL(gate_grad) {
    launch_kind<gate_grad_op>(on, *args, {{args->width}, {args->x, args->out_grad, args->x_grad}});
}

} // namespace cuda_plugin
