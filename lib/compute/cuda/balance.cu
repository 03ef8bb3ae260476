/* Counts are added with integer atomics, whose order cannot change a sum. */
#include "compute/cuda/launch.h"

namespace cuda_plugin {
namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP;

__global__ void begin_kernel(const balance_begin_args args) {
    const balance_state &s = args.state;
    const int64_t r = run_of_warp();
    if (r >= s.records)
        return;
    const int32_t first = s.offsets[r], end = s.offsets[r + 1];
    float weight = 0;
    int targets = 0;
    for (int32_t token = first + lane(); token < end; token += WARP) {
        const int32_t place = args.target_places[token];
        targets += place >= 0;
        weight += place < 0 ? 0 : args.target_weights ? args.target_weights[place] : 1;
    }
    weight = lane_sum(weight);
    targets = lane_sum(targets);
    for (int32_t token = first + lane(); token < end; token += WARP)
        s.token_records[token] = targets ? static_cast<int32_t>(r) : -1;
    for (int64_t e = lane(); e < s.experts; e += WARP)
        s.chosen[r * s.experts + e] = 0;
    const float rows = static_cast<float>(args.layers * (end - first));
    if (lane() == 0)
        s.factors[r] = targets ? __fdividef(weight * static_cast<float>(s.experts), rows * rows) : 0;
}

/* The softmax of one token's logits. The whole warp must make it. */
template <class T> struct token_softmax {
    const activation *logits;
    int64_t start;
    float highest = -INFINITY, share = 1;

    DEVICE token_softmax(const activation *all, int64_t token, int64_t experts) : logits(all), start(token * experts) {
        for (int64_t e = lane(); e < experts; e += WARP)
            highest = fmaxf(highest, element<T>(logits, start + e));
        for (int distance = WARP / 2; distance; distance /= 2)
            highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, distance));
        float sum = 0;
        for (int64_t e = lane(); e < experts; e += WARP)
            sum += of(e);
        share = __fdividef(1, lane_sum(sum));
    }

    DEVICE float of(int64_t expert) const { return __expf(element<T>(logits, start + expert) - highest) * share; }
};

template <class T> __global__ void add_kernel(const balance_add_args args) {
    const balance_state &s = args.state;
    const int64_t token = run_of_warp();
    if (token >= s.tokens)
        return;
    const token_softmax<T> softmax(args.logits, token, s.experts);
    float *sums = s.probabilities + token * s.experts;
    for (int64_t e = lane(); e < s.experts; e += WARP)
        sums[e] = softmax.of(e) + (args.accumulate ? sums[e] : 0);
    const int64_t r = s.token_records[token];
    for (int64_t j = lane(); j < args.top_k && r >= 0; j += WARP) {
        const int32_t expert = args.choices[token * args.top_k + j];
        atomicAdd(s.chosen + r * s.experts + expert, 1);
        atomicAdd(args.load + expert, 1);
    }
}

/* A block for each record, whose warps take its tokens in turn. */
__global__ void record_loss_kernel(const balance_sum_args args) {
    const balance_state &s = args.state;
    const int64_t r = blockIdx.x;
    double dot = 0;
    for (int64_t token = s.offsets[r] + threadIdx.x / WARP; token < s.offsets[r + 1]; token += WARPS) {
        float part = 0;
        for (int64_t e = lane(); e < s.experts && s.token_records[token] >= 0; e += WARP)
            part += static_cast<float>(s.chosen[r * s.experts + e]) * s.probabilities[token * s.experts + e];
        dot += part;
    }
    dot = block_sum(dot);
    if (threadIdx.x == 0)
        args.workspace[r] = s.factors[r] * static_cast<float>(dot);
}

__global__ void total_loss_kernel(const balance_sum_args args) {
    double loss = 0;
    for (int64_t r = threadIdx.x; r < args.state.records; r += THREADS)
        loss += args.workspace[r];
    loss = block_sum(loss);
    if (threadIdx.x == 0)
        *args.loss += static_cast<float>(loss);
}

template <class T> __global__ void grad_kernel(const balance_grad_args args) {
    const balance_state &s = args.state;
    const int64_t token = run_of_warp();
    if (token >= s.tokens)
        return;
    const int64_t r = s.token_records[token];
    const token_softmax<T> softmax(args.logits, token, s.experts);
    float mean = 0;
    for (int64_t e = lane(); e < s.experts && r >= 0; e += WARP)
        mean += softmax.of(e) * static_cast<float>(s.chosen[r * s.experts + e]);
    mean = lane_sum(mean);
    for (int64_t e = lane(); e < s.experts; e += WARP) {
        const int64_t at = token * s.experts + e;
        float grad = args.accumulate ? element<T>(args.logits_grad, at) : 0;
        if (r >= 0)
            grad +=
                args.factor * s.factors[r] * softmax.of(e) * (static_cast<float>(s.chosen[r * s.experts + e]) - mean);
        store<T, 1>(args.logits_grad, at, {{grad}});
    }
}

} // namespace

KERNEL(balance_begin) {
    launch(on, begin_kernel, warp_for_each(args->state.records), *args);
}

KERNEL(balance_add) {
    with_type(on->activation_type, [&](auto type) {
        launch(on, add_kernel<typename decltype(type)::T>, warp_for_each(args->state.tokens), *args);
    });
}

KERNEL(balance_sum) {
    launch(on, record_loss_kernel, {static_cast<unsigned>(args->state.records), THREADS}, *args);
    launch(on, total_loss_kernel, {1, THREADS}, *args);
}

KERNEL(balance_grad) {
    with_type(on->activation_type, [&](auto type) {
        launch(on, grad_kernel<typename decltype(type)::T>, warp_for_each(args->state.tokens), *args);
    });
}

} // namespace cuda_plugin
