/* A warp takes one token, one row or one expert. */
#include "compute/cuda/launch.h"

namespace cuda_plugin {
namespace {

/* One token's logits. */
template <class T> struct softmax {
    const T *logits;
    float highest;

    DEVICE float term(int64_t expert) const { return expf(widen(logits[expert]) - highest); }

    /* A lane reads only every 32nd choice, from its own number on. */
    DEVICE float sum(const route_args &a, const int32_t *choices) const {
        float own = 0;
        for (int64_t j = lane(); j < (a.rescales ? a.groups.top_k : a.groups.experts); j += WARP)
            own += term(a.rescales ? choices[j] : j);
        return lane_sum(own);
    }
};

/* The highest rank that is at most `most`. */
template <class T> DEVICE uint64_t next_rank(const T *logits, int64_t experts, uint64_t most) {
    uint64_t best = 0;
    for (int e = lane(); e < experts; e += WARP) {
        const uint64_t rank = route_rank(widen(logits[e]), e);
        best = rank <= most && rank > best ? rank : best;
    }
#pragma unroll
    for (int distance = WARP / 2; distance; distance /= 2) {
        const uint64_t other = __shfl_xor_sync(ALL_LANES, best, distance);
        best = other > best ? other : best;
    }
    return best;
}

template <class T> __global__ void choose_kernel(const route_args a) {
    const int64_t token = run_of_warp(), top_k = a.groups.top_k;
    if (token >= a.groups.tokens)
        return;
    softmax<T> of = {reinterpret_cast<const T *>(a.logits) + token * a.groups.experts, 0};
    int32_t *choices = a.groups.choices + token * top_k;
    uint64_t most = UINT64_MAX;
    for (int j = 0; j < top_k; j++) {
        const uint64_t rank = next_rank(of.logits, a.groups.experts, most);
        most = rank - 1;
        if (j == 0)
            of.highest = widen(of.logits[route_ranked_expert(rank)]);
        if (j % WARP == lane())
            choices[j] = route_ranked_expert(rank);
    }
    const float sum = of.sum(a, choices);
    for (int j = lane(); j < top_k; j += WARP)
        store<T, 1>(a.weights, token * top_k + j, {of.term(choices[j]) / sum * (a.scales ? a.scales[choices[j]] : 1)});
}

/* A block takes one expert, and each of its warps a run of the choices. The first pass counts the choices that sort
 * before the warp's own, and the second gives those their rows. */
__global__ void sort_kernel(const expert_groups groups) {
    __shared__ int of_lower[BLOCK_ROWS], of_expert[BLOCK_ROWS];
    const auto expert = static_cast<int>(blockIdx.x), warp = static_cast<int>(threadIdx.y);
    const auto count = static_cast<int>(expert_rows(&groups));
    const int run = (count / (WARP * BLOCK_ROWS) + 1) * WARP, first = warp * run, end = min(first + run, count);
    int lower = 0, equal = 0;
#pragma unroll 8
    for (int choice = first + lane(); choice < end; choice += WARP) {
        lower += groups.choices[choice] < expert;
        equal += groups.choices[choice] == expert;
    }
    lower = lane_sum(lower), equal = lane_sum(equal);
    if (lane() == 0)
        of_lower[warp] = lower, of_expert[warp] = equal;
    __syncthreads();
    int next = 0;
    EACH_OF (BLOCK_ROWS)
        next += of_lower[i] + (i < warp ? of_expert[i] : 0);
    if (warp == 0 && lane() == 0) {
        groups.offsets[expert] = next;
        if (expert == 0)
            groups.offsets[groups.experts] = count;
    }
    constexpr int AT_ONCE = 8; /* loads that are under way together */
    for (int start = first; start < end && equal > 0; start += AT_ONCE * WARP) {
        bool matches[AT_ONCE];
        EACH_OF (AT_ONCE) {
            const int choice = start + i * WARP + lane();
            matches[i] = choice < end && groups.choices[choice] == expert;
        }
        for (int i = 0; i < AT_ONCE && start + i * WARP < end; i++) {
            const unsigned lanes = __ballot_sync(ALL_LANES, matches[i]);
            const int choice = start + i * WARP + lane(), row = next + __popc(lanes & ((1U << lane()) - 1));
            next += __popc(lanes);
            if (!matches[i])
                continue;
            groups.choice_rows[choice] = row;
            groups.row_choices[row] = choice;
            groups.row_tokens[row] = choice / static_cast<int>(groups.top_k);
        }
    }
}

/* It also leaves the terms of the scales' gradient in the workspace, by row. */
template <class T> __global__ void logits_grad_kernel(const route_grad_args a) {
    const route_args &forward = a.forward;
    const int64_t token = run_of_warp(), top_k = forward.groups.top_k, experts = forward.groups.experts;
    if (token >= forward.groups.tokens)
        return;
    const T *logits = reinterpret_cast<const T *>(forward.logits) + token * experts;
    const T *weights_grad = reinterpret_cast<const T *>(a.weights_grad) + token * top_k;
    const int32_t *choices = forward.groups.choices + token * top_k;
    const softmax<T> of = {logits, widen(logits[choices[0]])};
    const float inverse_sum = 1 / of.sum(forward, choices);
    float mean = 0;
    for (int j = lane(); j < top_k; j += WARP) {
        const float scale_grad = of.term(choices[j]) * inverse_sum * widen(weights_grad[j]);
        mean += scale_grad * (forward.scales ? forward.scales[choices[j]] : 1);
        if (a.scales_grad)
            a.workspace[forward.groups.choice_rows[token * top_k + j]] = scale_grad;
    }
    mean = lane_sum(mean);
    for (int e = lane(); a.logits_grad && e < experts; e += WARP) {
        float excess = forward.rescales ? 0 : -mean;
        for (int j = 0; j < top_k; j++)
            if (choices[j] == e)
                excess = widen(weights_grad[j]) * (forward.scales ? forward.scales[e] : 1) - mean;
        const float before = a.accumulate ? load<T, 1>(a.logits_grad, token * experts + e).at[0] : 0;
        store<T, 1>(a.logits_grad, token * experts + e, {before + of.term(e) * inverse_sum * excess});
    }
}

__global__ void scales_grad_kernel(const route_grad_args a) {
    const expert_groups &groups = a.forward.groups;
    const int64_t expert = run_of_warp();
    if (expert >= groups.experts)
        return;
    float sum = 0;
    for (int row = groups.offsets[expert] + lane(); row < groups.offsets[expert + 1]; row += WARP)
        sum += a.workspace[row];
    sum = lane_sum(sum);
    if (lane() == 0)
        a.scales_grad[expert] += sum * a.factor;
}

struct combine_op : combine_args {
    template <class T, int N> DEVICE void apply(int64_t token, int64_t column) const {
        pack<N> sum = {};
#pragma unroll 2
        for (int64_t choice = token * groups.top_k; choice < (token + 1) * groups.top_k; choice++) {
            const pack<N> term = load<T, N>(x, groups.choice_rows[choice] * width + column);
            const pack<N> more = bias ? load<float, N>(bias, groups.choices[choice] * width + column) : pack<N>{};
            const float weight = weights ? load<T, 1>(weights, choice).at[0] : 1;
            EACH_OF (N)
                sum.at[i] += weight * (term.at[i] + more.at[i]);
        }
        const pack<N> before = addend ? load<T, N>(addend, token * width + column) : pack<N>{};
        EACH_OF (N)
            sum.at[i] += before.at[i];
        store<T, N>(out, token * width + column, sum);
    }
};

template <class T, int N> __global__ void combine_grad_kernel(const combine_grad_args a) {
    const int64_t row = run_of_warp();
    if (row >= expert_rows(&a.groups))
        return;
    const int64_t choice = a.groups.row_choices[row];
    const float weight = load<T, 1>(a.weights, choice).at[0];
    float sum = 0;
    for (int64_t column = lane() * N; column < a.hidden_width; column += WARP * N) {
        const int64_t at = row * a.hidden_width + column;
        pack<N> hidden = load<T, N>(a.hidden, at), grad = load<T, N>(a.hidden_grad, at);
        EACH_OF (N) {
            sum += hidden.at[i] * grad.at[i];
            hidden.at[i] *= weight;
            grad.at[i] *= weight;
        }
        store<T, N>(a.hidden, at, hidden);
        store<T, N>(a.hidden_grad, at, grad);
    }
    for (int64_t column = lane() * N; a.bias && column < a.width; column += WARP * N) {
        const pack<N> bias = load<float, N>(a.bias, a.groups.choices[choice] * a.width + column);
        const pack<N> grad = load<T, N>(a.out_grad, a.groups.row_tokens[row] * a.width + column);
        EACH_OF (N)
            sum += bias.at[i] * grad.at[i];
    }
    sum = lane_sum(sum);
    if (lane() == 0)
        store<T, 1>(a.weights_grad, choice, {sum});
}

} // namespace

KERNEL(route) {
    with_type(on->activation_type, [&](auto chosen) {
        launch(on, choose_kernel<typename decltype(chosen)::T>, warp_for_each(args->groups.tokens), *args);
    });
    launch(on, sort_kernel, {static_cast<unsigned>(args->groups.experts), dim3(WARP, BLOCK_ROWS)}, args->groups);
}

KERNEL(route_grad) {
    const expert_groups &groups = args->forward.groups;
    with_type(on->activation_type, [&](auto chosen) {
        launch(on, logits_grad_kernel<typename decltype(chosen)::T>, warp_for_each(groups.tokens), *args);
    });
    if (args->scales_grad)
        launch(on, scales_grad_kernel, warp_for_each(groups.experts), *args);
}

KERNEL(combine) {
    each_pack(on, on->activation_type, combine_op{*args}, args->groups.tokens, args->width,
              {{args->width}, {args->x, args->bias, args->addend, args->out}});
}

KERNEL(combine_grad) {
    with_access(on->activation_type,
                {{args->hidden_width, args->width}, {args->hidden, args->hidden_grad, args->bias, args->out_grad}},
                [&](auto chosen) {
                    using A = decltype(chosen);
                    launch(on, combine_grad_kernel<typename A::T, A::N>, warp_for_each(expert_rows(&args->groups)),
                           *args);
                });
}

} // namespace cuda_plugin
