#include "compute/cuda/launch.h"

namespace cuda_plugin {

constexpr float LINEAR = GELU_LINEAR, CUBIC = GELU_CUBIC;

/* The sigmoid in a kind's function of x. */
template <gate_kind KIND> DEVICE float opening(float x) {
    return sigmoid(gate_is_tanh_gelu(KIND) ? x * (LINEAR + CUBIC * x * x) : x);
}

/* The derivative of that function, divided by `open`. */
template <gate_kind KIND> DEVICE float relative_slope(float x, float open) {
    if (KIND == GATE_SIGMOID)
        return 1 - open;
    return gate_is_tanh_gelu(KIND) ? 1 + x * (1 - open) * (LINEAR + 3 * CUBIC * x * x) : 1 + x * (1 - open);
}

/* Whether a kind's function is made of `opening`. */
template <gate_kind KIND>
constexpr bool HAS_SIGMOID = KIND != GATE_GELU_EXACT &&KIND != GATE_GEGLU_EXACT &&KIND != GATE_TANH &&KIND != GATE_RELU;

struct curve_point {
    float value, slope;
};

/* For the other kinds. */
template <gate_kind KIND> DEVICE curve_point curve_at(float x) {
    if (KIND == GATE_RELU)
        return {x < 0 ? 0 : x, x <= 0 ? 0.0F : 1.0F};
    if (KIND == GATE_TANH) {
        const float bent = tanhf(x);
        return {bent, 1 - bent * bent};
    }
    const float below = 0.5F + 0.5F * erff(x * static_cast<float>(M_SQRT1_2));
    return {x * below, below + x * static_cast<float>(NORMAL_PEAK) * expf(-0.5F * x * x)};
}

template <gate_kind KIND> DEVICE float gate_function(float x) {
    return HAS_SIGMOID<KIND> ? opening<KIND>(x) * (KIND == GATE_SIGMOID ? 1 : x) : curve_at<KIND>(x).value;
}

template <gate_kind KIND> struct gate_op : gate_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t at = row * gate_stride(KIND, width, up) + column;
        pack<N> values = load<T, N>(x, at);
        EACH_OF (N)
            values.at[i] = gate_function<KIND>(values.at[i]);
        if (gate_inputs(KIND) == 2) {
            const pack<N> ups = load<T, N>(up ? up : x, up ? at : at + width);
            EACH_OF (N)
                values.at[i] *= ups.at[i];
        }
        store<T, N>(out, row * width + column, values);
    }
};

template <gate_kind KIND> struct gate_grad_op : gate_grad_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t at = row * gate_stride(KIND, width, up) + column;
        const pack<N> values = load<T, N>(x, at);
        pack<N> grad = load<T, N>(out_grad, row * width + column);
        if (gate_inputs(KIND) == 2) {
            const int64_t up_at = up ? at : at + width;
            pack<N> ups = load<T, N>(up ? up : x, up_at);
            EACH_OF (N) {
                if constexpr (HAS_SIGMOID<KIND>) {
                    const float open = opening<KIND>(values.at[i]), passed = grad.at[i] * open;
                    grad.at[i] = passed * ups.at[i] * relative_slope<KIND>(values.at[i], open);
                    ups.at[i] = KIND == GATE_SIGMOID ? passed : passed * values.at[i];
                } else {
                    const curve_point point = curve_at<KIND>(values.at[i]);
                    const float passed = grad.at[i];
                    grad.at[i] = passed * ups.at[i] * point.slope;
                    ups.at[i] = passed * point.value;
                }
            }
            store<T, N>(up ? up_grad : x_grad, up_at, ups);
        } else if constexpr (!HAS_SIGMOID<KIND>) {
            EACH_OF (N)
                grad.at[i] *= curve_at<KIND>(values.at[i]).slope;
        } else {
            EACH_OF (N) {
                const float open = opening<KIND>(values.at[i]);
                grad.at[i] *= open * relative_slope<KIND>(values.at[i], open);
            }
        }
        store<T, N>(x_grad, at, grad);
    }
};

/* NaN stays NaN, which it would not in fminf. */
DEVICE float clamped(float x, float lowest, float highest) {
    return x < lowest ? lowest : x > highest ? highest : x;
}

template <> struct gate_op<GATE_CLAMPED> : gate_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t at = row * width + column;
        const pack<N> halves[2] = {load<T, N>(x, 2 * at), load<T, N>(x, 2 * at + N)};
        pack<N> values;
        EACH_OF (N) {
            const float first = clamped(halves[2 * i / N].at[2 * i % N], -INFINITY, clamp.limit);
            const float second = clamped(halves[(2 * i + 1) / N].at[(2 * i + 1) % N], -clamp.limit, clamp.limit);
            values.at[i] = first * sigmoid(clamp.sharpness * first) * (second + 1);
        }
        store<T, N>(out, at, values);
    }
};

template <> struct gate_grad_op<GATE_CLAMPED> : gate_grad_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t at = row * width + column;
        const pack<N> grad = load<T, N>(out_grad, at);
        pack<N> halves[2] = {load<T, N>(x, 2 * at), load<T, N>(x, 2 * at + N)};
        EACH_OF (N) {
            float &first = halves[2 * i / N].at[2 * i % N], &second = halves[(2 * i + 1) / N].at[(2 * i + 1) % N];
            const float capped = clamped(first, -INFINITY, clamp.limit), sharp = clamp.sharpness * capped;
            const float open = sigmoid(sharp), passed = grad.at[i] * open;
            const float factor = clamped(second, -clamp.limit, clamp.limit) + 1;
            first = first > clamp.limit ? 0 : passed * factor * relative_slope<GATE_CLAMPED>(sharp, open);
            second = fabsf(second) > clamp.limit ? 0 : passed * capped;
        }
        store<T, N>(x_grad, 2 * at, halves[0]);
        store<T, N>(x_grad, 2 * at + N, halves[1]);
    }
};

/* Each kind is compiled by itself, so that none pays for another's registers. */
template <template <gate_kind> class Op, int KIND = 0, class Args>
void launch_kind(const device *on, const Args &args, const alignment &needs) {
    if (args.kind == KIND)
        each_pack(on, on->activation_type, Op<static_cast<gate_kind>(KIND)>{args}, args.rows, args.width, needs);
    else if constexpr (KIND + 1 < GATE_KINDS)
        launch_kind<Op, KIND + 1>(on, args, needs);
}

KERNEL(gate) {
    launch_kind<gate_op>(on, *args, {{args->width}, {args->x, args->up, args->out}});
}

KERNEL(gate_grad) {
    launch_kind<gate_grad_op>(on, *args,
                              {{args->width}, {args->x, args->up, args->out_grad, args->x_grad, args->up_grad}});
}

struct gate_rows_op : gate_rows_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const float open = sigmoid(element<T>(gates, row));
        const pack<N> values = load<T, N>(x, row * width + column);
        pack<N> sums = load<T, N>(addend, row * width + column);
        EACH_OF (N)
            sums.at[i] += open * values.at[i];
        store<T, N>(out, row * width + column, sums);
    }
};

template <class T, int N> __global__ void gate_rows_grad_kernel(const gate_rows_grad_args args) {
    const int64_t row = run_of_warp();
    if (row >= args.rows)
        return;
    const float open = sigmoid(element<T>(args.gates, row));
    float dot = 0;
    for (int64_t at = row * args.width + lane() * N; at < (row + 1) * args.width; at += WARP * N) {
        const pack<N> values = load<T, N>(args.x, at);
        pack<N> grad = load<T, N>(args.out_grad, at);
        EACH_OF (N) {
            dot += grad.at[i] * values.at[i];
            grad.at[i] *= open;
        }
        store<T, N>(args.x_grad, at, grad);
    }
    dot = lane_sum(dot);
    if (lane() == 0)
        store<T, 1>(args.gates_grad, row, {{dot * open * (1 - open)}});
}

KERNEL(gate_rows) {
    each_pack(on, on->activation_type, gate_rows_op{*args}, args->rows, args->width,
              {{args->width}, {args->x, args->addend, args->out}});
}

KERNEL(gate_rows_grad) {
    with_access(on->activation_type, {{args->width}, {args->x, args->out_grad, args->x_grad}}, [&](auto chosen) {
        using A = decltype(chosen);
        launch(on, gate_rows_grad_kernel<typename A::T, A::N>, warp_for_each(args->rows), *args);
    });
}

} // namespace cuda_plugin
