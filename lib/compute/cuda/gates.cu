#include "compute/cuda/launch.h"

namespace cuda_plugin {

DEVICE float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(fminf(-x, 80))); /* the fast division needs a divisor below 2^126 */
}

struct swiglu_op : swiglu_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const pack<N> gate = load<T, N>(x, 2 * row * width + column);
        pack<N> up = load<T, N>(x, (2 * row + 1) * width + column);
        EACH_OF (N)
            up.at[i] *= gate.at[i] * sigmoid(gate.at[i]);
        store<T, N>(out, row * width + column, up);
    }
};

KERNEL(swiglu) {
    each_pack(on, on->activation_type, swiglu_op{*args}, args->rows, args->width,
              {{args->width}, {args->x, args->out}});
}

struct swiglu_grad_op : swiglu_grad_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t gate_at = 2 * row * width + column, up_at = gate_at + width;
        const pack<N> gate = load<T, N>(x, gate_at), up = load<T, N>(x, up_at);
        const pack<N> grad = load<T, N>(out_grad, row * width + column);
        pack<N> gate_grad, up_grad;
        EACH_OF (N) {
            const float open = sigmoid(gate.at[i]), passed = grad.at[i] * open;
            gate_grad.at[i] = passed * up.at[i] * (1 + gate.at[i] * (1 - open));
            up_grad.at[i] = passed * gate.at[i];
        }
        store<T, N>(x_grad, gate_at, gate_grad);
        store<T, N>(x_grad, up_at, up_grad);
    }
};

KERNEL(swiglu_grad) {
    each_pack(on, on->activation_type, swiglu_grad_op{*args}, args->rows, args->width,
              {{args->width}, {args->x, args->out_grad, args->x_grad}});
}

constexpr float LINEAR = GELU_LINEAR, CUBIC = GELU_CUBIC;

DEVICE float gelu_gate(float x) {
    return sigmoid(x * (LINEAR + CUBIC * x * x));
}

struct gelu_op : gelu_args {
    template <class T, int N> DEVICE void apply(int64_t index) const {
        pack<N> values = load<T, N>(x, index);
        EACH_OF (N)
            values.at[i] *= gelu_gate(values.at[i]);
        store<T, N>(out, index, values);
    }
};

KERNEL(gelu) {
    const int64_t count = args->rows * args->width;
    each_element(on, on->activation_type, gelu_op{*args}, count, {{count}, {args->x, args->out}});
}

struct gelu_grad_op : gelu_grad_args {
    template <class T, int N> DEVICE void apply(int64_t index) const {
        const pack<N> values = load<T, N>(x, index);
        pack<N> grad = load<T, N>(out_grad, index);
        EACH_OF (N) {
            const float value = values.at[i], gate = gelu_gate(value);
            grad.at[i] *= gate * (1 + value * (1 - gate) * (LINEAR + 3 * CUBIC * value * value));
        }
        store<T, N>(x_grad, index, grad);
    }
};

KERNEL(gelu_grad) {
    const int64_t count = args->rows * args->width;
    each_element(on, on->activation_type, gelu_grad_op{*args}, count,
                 {{count}, {args->x, args->out_grad, args->x_grad}});
}

} // namespace cuda_plugin
