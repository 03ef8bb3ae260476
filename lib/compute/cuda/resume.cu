/* The convolution and the delta rule, from a cached state. A thread keeps one column of a record's state in registers
 * while it goes down the record's rows. */
#include "compute/cuda/launch.h"

namespace cuda_plugin {

DEVICE float tap_weight(const causal_convolution &of, int64_t index) {
    return of.weight_type == DTYPE_F32    ? element<float>(of.weight, index)
           : of.weight_type == DTYPE_BF16 ? element<bf16>(of.weight, index)
                                          : element<fp16>(of.weight, index);
}

template <class T> __global__ void resume_convolution_kernel(const resume_convolution_args a) {
    const causal_convolution &of = a.of;
    const int64_t record = blockIdx.x, channel = static_cast<int64_t>(blockIdx.y) * blockDim.x + threadIdx.x;
    if (channel >= of.channels)
        return;
    const int32_t first = a.records.offsets[record], end = a.records.offsets[record + 1];
    float *state = record_state(&a.states, record) + channel;
    pack<MOST_TAPS> weights, inputs; /* by how many rows back the input lies */
    EACH_OF (MOST_TAPS) {
        weights.at[i] = i < of.taps ? tap_weight(of, (channel + 1) * of.taps - 1 - i) : 0;
        inputs.at[i] = i < of.taps - 1 && of.positions[first] > 0 ? state[i * of.channels] : 0;
    }
    for (int64_t row = first; row < end; row++) {
        const int64_t at = row * of.stride + channel;
        EACH_OF (MOST_TAPS - 1)
            inputs.at[MOST_TAPS - 1 - i] = inputs.at[MOST_TAPS - 2 - i];
        inputs.at[0] = element<T>(of.x, at) * (of.in_gate ? element<T>(of.in_gate, at) : 1);
        float sum = of.bias ? of.bias[channel] : 0;
        EACH_OF (MOST_TAPS)
            sum += i < of.taps ? weights.at[i] * inputs.at[i] : 0;
        sum *= of.silu ? sigmoid(sum) : 1;
        set_element<T>(a.out, row * of.channels + channel, of.out_gate ? sum * element<T>(of.out_gate, at) : sum);
    }
    EACH_OF (MOST_TAPS)
        if (i < of.taps - 1)
            state[i * of.channels] = inputs.at[i];
}

KERNEL(resume_convolution) {
    constexpr int THREADS = 128;
    with_type(on->activation_type, [&](auto chosen) {
        launch(on, resume_convolution_kernel<typename decltype(chosen)::T>,
               {dim3(blocks_for(args->records.records, 1), blocks_for(args->of.channels, THREADS)), THREADS}, *args);
    });
}

/* Each warp of a block holds this many keys of the block's WARP columns. */
constexpr int WARP_KEYS = WARP, KEY_WARPS = DELTA_MOST_KEY_WIDTH / WARP_KEYS;

/* The sum of each warp's term, for each lane. A round of `terms` may be used again after the next __syncthreads. */
DEVICE float sum_over_warps(float (&terms)[KEY_WARPS][WARP], float term) {
    terms[threadIdx.y][threadIdx.x] = term;
    __syncthreads();
    float sum = 0;
    EACH_OF (KEY_WARPS)
        sum += terms[i][threadIdx.x];
    return sum;
}

template <class T> __global__ void resume_delta_rule_kernel(const resume_delta_rule_args a) {
    __shared__ float queries[DELTA_MOST_KEY_WIDTH], keys[DELTA_MOST_KEY_WIDTH], terms[4][KEY_WARPS][WARP];
    const delta_layout &layout = a.layout;
    const int64_t record = blockIdx.x, head = blockIdx.y, column = blockIdx.z * WARP + threadIdx.x;
    const int64_t heads = layout.value_heads, values = layout.value_width, top = threadIdx.y * WARP_KEYS;
    const int64_t own_key = top + threadIdx.x, first = a.of.offsets[record];
    const head_columns at = delta_columns(&layout, head);
    const bool has_column = column < values, has_key = own_key<layout.key_width, resumes = a.of.positions[first]> 0;
    float *kept = record_state(&a.states, record) + head * layout.key_width * values;
    pack<WARP_KEYS> state;
    EACH_OF (WARP_KEYS)
        state.at[i] = resumes && has_column && top + i < layout.key_width ? kept[(top + i) * values + column] : 0;
    for (int64_t token = first; token < a.of.offsets[record + 1]; token++) {
        const int64_t row = token * delta_qkv_width(&layout), ab = 2 * token * heads + head;
        const float query = queries[own_key] = has_key ? element<T>(a.qkv, row + at.query + own_key) : 0;
        const float key = keys[own_key] = has_key ? element<T>(a.qkv, row + at.key + own_key) : 0;
        const float query_squares = sum_over_warps(terms[0], lane_sum(query * query)) + DELTA_EPSILON;
        const float key_scale = 1 / sqrtf(sum_over_warps(terms[1], lane_sum(key * key)) + DELTA_EPSILON);
        const delta_gates gates =
            delta_gates_of(element<T>(a.ab, ab), element<T>(a.ab, ab + heads), a.a_log[head], a.dt_bias[head]);
        const float alpha = expf(gates.log_alpha), value = has_column ? element<T>(a.qkv, row + at.value + column) : 0;
        float recalled = 0, out = 0;
        EACH_OF (WARP_KEYS)
            recalled += state.at[i] * keys[top + i];
        const float u = gates.beta * (value - alpha * key_scale * sum_over_warps(terms[2], recalled)) * key_scale;
        EACH_OF (WARP_KEYS) {
            state.at[i] = alpha * state.at[i] + keys[top + i] * u;
            out += state.at[i] * queries[top + i];
        }
        out = sum_over_warps(terms[3], out) / sqrtf(query_squares * static_cast<float>(layout.key_width));
        if (has_column && threadIdx.y == 0)
            set_element<T>(a.out, (token * heads + head) * values + column, out);
    }
    EACH_OF (WARP_KEYS)
        if (has_column && top + i < layout.key_width)
            kept[(top + i) * values + column] = state.at[i];
}

KERNEL(resume_delta_rule) {
    const dim3 grid(blocks_for(args->of.records, 1), blocks_for(args->layout.value_heads, 1),
                    blocks_for(args->layout.value_width, WARP));
    with_type(on->activation_type, [&](auto chosen) {
        launch(on, resume_delta_rule_kernel<typename decltype(chosen)::T>, {grid, dim3(WARP, KEY_WARPS)}, *args);
    });
}

} // namespace cuda_plugin
