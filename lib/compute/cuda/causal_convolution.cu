/* A thread takes one channel down a strip of rows, with its weights and its latest inputs in registers. So each input
 * is read about once, and a warp reads neighbouring channels. */
#include "compute/cuda/column_sums.h"

namespace cuda_plugin {

constexpr int STRIP_ROWS = 32;

DEVICE float opening(const causal_convolution &of, float sum) {
    return of.silu ? sigmoid(sum) : 1;
}

template <int N> DEVICE void shift_in(pack<N> &latest, float value) {
#pragma unroll
    for (int i = N - 1; i > 0; i--)
        latest.at[i] = latest.at[i - 1];
    latest.at[0] = value;
}

/* Both packs go by how many rows back the input lies. Beyond the taps the weights are zero. */
template <class T, int TAPS> struct sliding_window {
    pack<TAPS> weights, inputs;
    float bias;
    int64_t channel;

    DEVICE void take_weights(const causal_convolution &of, int64_t own_channel) {
        channel = own_channel;
        bias = of.bias ? of.bias[channel] : 0;
        EACH_OF (TAPS) {
            const int64_t at = (channel + 1) * of.taps - 1 - i;
            weights.at[i] = i >= of.taps                   ? 0
                            : of.weight_type == DTYPE_F32  ? element<float>(of.weight, at)
                            : of.weight_type == DTYPE_BF16 ? element<bf16>(of.weight, at)
                                                           : element<fp16>(of.weight, at);
        }
    }

    DEVICE float input(const causal_convolution &of, int64_t row) const {
        const int64_t at = row * of.stride + channel;
        return element<T>(of.x, at) * (of.in_gate ? element<T>(of.in_gate, at) : 1);
    }

    /* Takes the inputs that precede `row` in its record. */
    DEVICE void start_at(const causal_convolution &of, int64_t row) {
        EACH_OF (TAPS)
            inputs.at[i] = i + 1 < of.taps && i < of.positions[row] ? input(of, row - 1 - i) : 0;
    }

    /* Moves on to the next row, and returns its sum. */
    DEVICE float advance(const causal_convolution &of, int64_t row) {
        if (of.positions[row] == 0)
            inputs = {};
        shift_in(inputs, input(of, row));
        float sum = bias;
        EACH_OF (TAPS)
            sum += weights.at[i] * inputs.at[i];
        return sum;
    }
};

#define EACH_STRIP(first, of)                                                                        \
    for (int64_t first = (static_cast<int64_t>(blockIdx.y) * BLOCK_ROWS + threadIdx.y) * STRIP_ROWS; \
         first < (of).rows; first += static_cast<int64_t>(gridDim.y) * BLOCK_ROWS * STRIP_ROWS)

template <class T, int TAPS> __global__ void causal_convolve_kernel(const causal_convolve_args a) {
    const causal_convolution &of = a.of;
    const int64_t channel = thread_in_grid();
    if (channel >= of.channels)
        return;
    sliding_window<T, TAPS> window;
    window.take_weights(of, channel);
    EACH_STRIP (first, of) {
        window.start_at(of, first);
        for (int64_t row = first; row < first + STRIP_ROWS && row < of.rows; row++) {
            const float sum = window.advance(of, row);
            const float gate = of.out_gate ? element<T>(of.out_gate, row * of.stride + channel) : 1;
            set_element<T>(a.out, row * of.channels + channel, sum * opening(of, sum) * gate);
        }
    }
}

/* Calls `body` with the activations' type, and with room for the taps as its count. */
template <class Body> void with_window(const device *on, const causal_convolution &of, const Body &body) {
    with_type(on->activation_type, [&](auto wide) {
        using T = typename decltype(wide)::T;
        if (of.taps <= MOST_TAPS / 2)
            body(access<T, MOST_TAPS / 2>());
        else
            body(access<T, MOST_TAPS>());
    });
}

static extents strips_of(const causal_convolution &of, int64_t most_parts) {
    const int64_t parts = std::min(divide_up(of.rows, BLOCK_ROWS * STRIP_ROWS), most_parts);
    return {dim3(blocks_for(of.channels, WARP), static_cast<unsigned>(parts)), dim3(WARP, BLOCK_ROWS)};
}

KERNEL(causal_convolve) {
    with_window(on, args->of, [&](auto chosen) {
        using A = decltype(chosen);
        launch(on, causal_convolve_kernel<typename A::T, A::N>, strips_of(args->of, 65535), *args);
    });
}

template <class T> DEVICE void write_input_grads(const causal_convolve_grad_args &a, int64_t at, float grad) {
    if (a.of.in_gate) {
        set_element<T>(a.in_gate_grad, at, grad * element<T>(a.of.x, at));
        grad *= element<T>(a.of.in_gate, at);
    }
    set_element<T>(a.x_grad, at, grad);
}

/* An input's gradient is complete TAPS - 1 rows later, so a strip also goes over the first rows of the next. `sums`
 * has the weights' gradients, and then the bias's. */
template <class T, int TAPS>
DEVICE void strip_grad(const causal_convolve_grad_args &a, sliding_window<T, TAPS> &window, int64_t first,
                       pack<TAPS + 1> &sums) {
    const causal_convolution &of = a.of;
    const int64_t end = first + STRIP_ROWS < of.rows ? first + STRIP_ROWS : of.rows;
    pack<TAPS> input_grads = {};
    window.start_at(of, first);
    for (int64_t row = first; row < end + TAPS - 1; row++) {
        shift_in(input_grads, 0);
        if (row < of.rows) {
            const int64_t at = row * of.stride + window.channel;
            const float sum = window.advance(of, row), open = opening(of, sum);
            float grad = element<T>(a.out_grad, row * of.channels + window.channel) * open;
            if (of.out_gate && row < end)
                set_element<T>(a.out_gate_grad, at, grad * sum);
            grad *= (of.out_gate ? element<T>(of.out_gate, at) : 1) * (1 + sum * (1 - open));
            EACH_OF (TAPS) {
                input_grads.at[i] += i <= of.positions[row] ? grad * window.weights.at[i] : 0;
                sums.at[i] += row < end ? grad * window.inputs.at[i] : 0;
            }
            sums.at[TAPS] += row < end ? grad : 0;
        }
        if (row - (TAPS - 1) >= first)
            write_input_grads<T>(a, (row - (TAPS - 1)) * of.stride + window.channel, input_grads.at[TAPS - 1]);
    }
}

template <class T, int TAPS>
__global__ void causal_convolve_grad_kernel(const causal_convolve_grad_args a, float *weight_parts, float *bias_parts) {
    const causal_convolution &of = a.of;
    const int64_t channel = thread_in_grid(), place = blockIdx.y * of.channels + channel;
    pack<TAPS + 1> sums = {};
    if (channel < of.channels) {
        sliding_window<T, TAPS> window;
        window.take_weights(of, channel);
        EACH_STRIP (first, of)
            strip_grad(a, window, first, sums);
    }
    sums = sum_over_warps(sums);
    if (threadIdx.y > 0 || channel >= of.channels)
        return;
    EACH_OF (TAPS)
        if (i < of.taps)
            weight_parts[(place + 1) * of.taps - 1 - i] = sums.at[i];
    bias_parts[place] = sums.at[TAPS];
}

KERNEL(causal_convolve_grad) {
    const causal_convolution &of = args->of;
    const int64_t weights = of.channels * of.taps;
    const int64_t most_parts = SCRATCH_BYTES / ((weights + of.channels) * static_cast<int64_t>(sizeof(float)));
    CHECK(most_parts > 0);
    const extents size = strips_of(of, std::min<int64_t>(most_parts, 256));
    const int64_t parts = size.grid.y;
    float *weight_parts = scratch<float>(on), *bias_parts = weight_parts + parts * weights;
    with_window(on, of, [&](auto chosen) {
        using A = decltype(chosen);
        launch(on, causal_convolve_grad_kernel<typename A::T, A::N>, size, *args, weight_parts, bias_parts);
    });
    if (args->weight_grad)
        launch(on, add_partial_sums_kernel, {blocks_for(weights, WARP), size.block}, weight_parts, parts, weights,
               args->factor, args->weight_grad);
    if (args->bias_grad)
        launch(on, add_partial_sums_kernel, {blocks_for(of.channels, WARP), size.block}, bias_parts, parts, of.channels,
               args->factor, args->bias_grad);
}

} // namespace cuda_plugin
