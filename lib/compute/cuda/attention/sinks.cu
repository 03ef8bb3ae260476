/* Attention's sinks, in passes of their own, so that cuDNN serves a model that has them.
 *
 * A sink only enlarges a softmax's denominator. So forward, attention without it is scaled down afterwards. Backward
 * takes the weights from log_sum, which then includes the sink, and so is right as it stands. */
#include "compute/cuda/column_sums.h"

namespace cuda_plugin {

constexpr int SINK_THREADS = 256, HEAD_LANES = 4; /* the second is how many take one head of one token */

template <class T, int N> __global__ void add_sinks_kernel(const attention_args a) {
    const int64_t heads = a.shape.layout.heads, width = a.shape.layout.head_width;
    const int64_t queries = a.shape.tokens, run = thread_in_grid() / HEAD_LANES;
    const int64_t token = run / heads, head = run % heads, first = threadIdx.x % HEAD_LANES * N;
    float log_kept = 0;
    if (token < queries && first == 0) {
        float &log_sum = a.log_sum[head * queries + token];
        const float excess = a.sinks[head] - log_sum;
        log_kept = -fmaxf(excess, 0) - log1pf(expf(-fabsf(excess)));
        log_sum -= log_kept;
    }
    const float kept = expf(__shfl_sync(ALL_LANES, log_kept, 0, HEAD_LANES));
    for (int64_t column = first; column < (token < queries ? width : 0); column += HEAD_LANES * N) {
        pack<N> out = load<T, N>(a.out, run * width + column);
        EACH_OF (N)
            out.at[i] *= kept;
        store<T, N>(a.out, run * width + column, out);
    }
}

void add_sinks(device *on, const attention_args *args) {
    const attention_shape &shape = args->shape;
    const int64_t lanes = HEAD_LANES * shape.tokens * shape.layout.heads;
    with_access(on->activation_type, {{shape.layout.head_width}, {args->out}}, [&](auto chosen) {
        using A = decltype(chosen);
        launch(on, add_sinks_kernel<typename A::T, A::N>, {blocks_for(lanes, SINK_THREADS), SINK_THREADS}, *args);
    });
}

/* A block sums some tokens' terms for one head, into partial[block, head]. */
template <class T, int N> __global__ void sink_terms_kernel(const attention_grad_args g, float *partial) {
    const attention_args &a = g.forward;
    const int64_t heads = a.shape.layout.heads, width = a.shape.layout.head_width, head = blockIdx.y;
    float sum = 0;
    for (int64_t token = thread_in_grid() / HEAD_LANES; token < a.shape.tokens;
         token += gridDim.x * (SINK_THREADS / HEAD_LANES)) {
        const int64_t start = (token * heads + head) * width;
        float product = 0;
        for (int64_t column = threadIdx.x % HEAD_LANES * N; column < width; column += HEAD_LANES * N) {
            const pack<N> out = load<T, N>(a.out, start + column), grad = load<T, N>(g.out_grad, start + column);
            EACH_OF (N)
                product += out.at[i] * grad.at[i];
        }
        sum -= product * expf(a.sinks[head] - a.log_sum[head * a.shape.tokens + token]);
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        partial[blockIdx.x * heads + head] = sum;
}

void add_sinks_grad(device *on, const attention_grad_args *args) {
    const attention_shape &shape = args->forward.shape;
    const int64_t heads = shape.layout.heads;
    const unsigned parts = std::min(blocks_for(HEAD_LANES * shape.tokens, SINK_THREADS), 32U);
    const alignment needs = {{shape.layout.head_width}, {args->forward.out, args->out_grad}};
    with_access(on->activation_type, needs, [&](auto chosen) {
        using A = decltype(chosen);
        launch(on, sink_terms_kernel<typename A::T, A::N>, {dim3(parts, blocks_for(heads, 1)), SINK_THREADS}, *args,
               scratch<float>(on));
    });
    launch(on, add_partial_sums_kernel, {blocks_for(heads, WARP), dim3(WARP, BLOCK_ROWS)}, scratch<float>(on),
           int64_t{parts}, heads, args->factor, args->sinks_grad);
}

} // namespace cuda_plugin
