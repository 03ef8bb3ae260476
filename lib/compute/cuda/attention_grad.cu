/* Our own attention, backward. One kernel owns queries and another keys, so each gradient has one writer and a fixed
 * order; the price is that both work out the scores. The first leaves each query's out . out_grad for the second. */
#include "compute/cuda/attention_tiles.h"

namespace cuda_plugin {

/* What the gradient of a query's softmax needs. */
struct query_facts {
    float log_sum; /* in powers of two; infinite past the record's end, which makes the weights 0 */
    float expected;
    uint32_t mask_key;
};

DEVICE query_facts facts_of(const attention_args &a, const owned &own, int head, int query) {
    if (query >= own.length)
        return {INFINITY, 0, 0};
    return {a.log_sum[head * a.shape.tokens + own.start + query] * LOG2_E, 0,
            dropout_row_key(&a.mask, own.start + query, head)};
}

/* Turns a score into its weight after dropout, and that weight's gradient into the score's. */
DEVICE void softmax_backward(const dropout_mask &mask, const query_facts &query, int key, float &score, float &grad) {
    const float weight = exp2f(score - query.log_sum);
    const float kept = mask.rate > 0 ? dropout_factor(&mask, query.mask_key, key) : 1;
    grad = weight * (grad * kept - query.expected);
    score = weight * kept;
}

template <class T> DEVICE float row_product(const tiling &t, const T *in_tile, const T *in_memory, bool exists) {
    float sum = 0;
    for (int column = lane() % 4; column < (exists ? t.width : 0); column += 4)
        sum += widen(in_tile[column]) * widen(in_memory[column]);
    return lane_sum<4>(sum);
}

template <class T, int SLICE, int KEYS>
__global__ void __launch_bounds__(MOST_WARPS *WARP) query_grad_kernel(const attention_grad_args g, const tiling t) {
    const attention_args &a = g.forward;
    const attention_layout &layout = a.shape.layout;
    const owned own(a, t, true);
    if (own.first >= own.length)
        return;
    const int head = static_cast<int>(blockIdx.y);
    const int64_t stride = attention_qkv_width(&layout), out_stride = layout.heads * t.width;
    const int64_t out_start = own.start * out_stride + head * t.width;
    const head_columns at = attention_columns(&layout, head);
    const scoring score(layout, head);
    const T *record = reinterpret_cast<const T *>(a.qkv) + own.start * stride;
    T *queries = reinterpret_cast<T *>(dynamic_shared_memory()), *out_grads = queries + block_rows() * t.pitch;
    T *keys = out_grads + block_rows() * t.pitch, *values = keys + KEYS * t.pitch;

    load_tile(t, queries, record + at.query, stride, own.first, block_rows(), own.length);
    load_tile(t, out_grads, reinterpret_cast<const T *>(g.out_grad) + out_start, out_stride, own.first, block_rows(),
              own.length);
    await_tiles();
    query_facts facts[2];
    EACH_OF (2) {
        const int query = own.warp_first + fragment_row(2 * i);
        facts[i] = facts_of(a, own, head, query);
        facts[i].expected =
            row_product(t, out_grads + (query - own.first) * t.pitch,
                        reinterpret_cast<const T *>(a.out) + out_start + query * out_stride, query < own.length);
        if (blockIdx.z == 0 && lane() % 4 == 0 && query < own.length)
            a.workspace[head * a.shape.tokens + own.start + query] = facts[i].expected;
    }

    fragment<SLICE> sums = {};
    for (int first = max(own.first - t.window + 1, 0); first < own.end(); first += KEYS) {
        load_tile(t, keys, record + at.key, stride, first, KEYS, own.length);
        load_tile(t, values, record + at.value, stride, first, KEYS, own.length);
        await_tiles();
        if (first < own.warp_first + WARP_ROWS) {
            const fragment<KEYS> products = dot_products<KEYS>(t, queries, keys);
            fragment<KEYS> grads = dot_products<KEYS>(t, out_grads, values);
            EACH_IN_FRAGMENT (KEYS) {
                const int key = first + fragment_column(part, e);
                float weight = score(t, products.at[part][e], own.warp_first + fragment_row(e), key);
                softmax_backward(a.mask, facts[e / 2], key, weight, grads.at[part][e]);
            }
            mix_rows(t, sums, grads, keys);
        }
        __syncthreads();
    }
    store_slice(t, reinterpret_cast<T *>(g.qkv_grad) + (own.start + own.warp_first) * stride + at.query, stride,
                own.length - own.warp_first, sums, layout.scale, layout.scale);
}

template <class T, int SLICE, int QUERIES>
__global__ void __launch_bounds__(MOST_WARPS *WARP) key_grad_kernel(const attention_grad_args g, const tiling t) {
    __shared__ query_facts facts[QUERIES];
    const attention_args &a = g.forward;
    const attention_layout &layout = a.shape.layout;
    const owned own(a, t, false);
    if (own.first >= own.length)
        return;
    const int sharing = static_cast<int>(layout.heads / layout.kv_heads),
              first_head = static_cast<int>(blockIdx.y) * sharing;
    const int64_t stride = attention_qkv_width(&layout), out_stride = layout.heads * t.width;
    const head_columns at = attention_columns(&layout, first_head);
    const T *record = reinterpret_cast<const T *>(a.qkv) + own.start * stride;
    T *keys = reinterpret_cast<T *>(dynamic_shared_memory()), *values = keys + block_rows() * t.pitch;
    T *queries = values + block_rows() * t.pitch, *out_grads = queries + QUERIES * t.pitch;

    load_tile(t, keys, record + at.key, stride, own.first, block_rows(), own.length);
    load_tile(t, values, record + at.value, stride, own.first, block_rows(), own.length);
    fragment<SLICE> key_sums = {}, value_sums = {};
    for (int head = first_head; head < first_head + sharing; head++) {
        const scoring score(layout, head);
        const T *out_grad = reinterpret_cast<const T *>(g.out_grad) + own.start * out_stride + head * t.width;
        for (int first = own.first; first < min(own.end() - 1 + t.window, own.length); first += QUERIES) {
            load_tile(t, queries, record + at.query + (head - first_head) * t.width, stride, first, QUERIES,
                      own.length);
            load_tile(t, out_grads, out_grad, out_stride, first, QUERIES, own.length);
            for (int i = static_cast<int>(threadIdx.x); i < QUERIES; i += static_cast<int>(blockDim.x)) {
                facts[i] = facts_of(a, own, head, first + i);
                if (first + i < own.length)
                    facts[i].expected = a.workspace[head * a.shape.tokens + own.start + first + i];
            }
            await_tiles();
            if (first + QUERIES > own.warp_first) {
                fragment<QUERIES> weights = dot_products<QUERIES>(t, keys, queries);
                fragment<QUERIES> grads = dot_products<QUERIES>(t, values, out_grads);
                EACH_IN_FRAGMENT (QUERIES) {
                    const int key = own.warp_first + fragment_row(e), query = fragment_column(part, e);
                    weights.at[part][e] = score(t, weights.at[part][e], first + query, key);
                    softmax_backward(a.mask, facts[query], key, weights.at[part][e], grads.at[part][e]);
                }
                mix_rows(t, value_sums, weights, out_grads);
                mix_rows(t, key_sums, grads, queries);
            }
            __syncthreads();
        }
    }
    T *to = reinterpret_cast<T *>(g.qkv_grad) + (own.start + own.warp_first) * stride;
    store_slice(t, to + at.key, stride, own.length - own.warp_first, key_sums, layout.scale, layout.scale);
    store_slice(t, to + at.value, stride, own.length - own.warp_first, value_sums, 1, 1);
}

void tiled_attention_grad(device *on, const attention_grad_args *args) {
    const attention_args &a = args->forward;
    const attention_layout &layout = a.shape.layout;
    with_slice(on, layout, [&](auto chosen) {
        using T = typename decltype(chosen)::T;
        constexpr int SLICE = decltype(chosen)::N, OTHERS = sizeof(T) == 4 ? 16 : SLICE == 64 ? 64 : 32;
        tiled_launch plan =
            plan_tiles<T>(a, layout.heads, SLICE, 2, 2 * OTHERS, {a.qkv, args->out_grad, args->qkv_grad});
        launch(on, query_grad_kernel<T, SLICE, OTHERS>, plan.size, *args, plan.t);
        plan.size.grid.y = blocks_for(layout.kv_heads, 1);
        launch(on, key_grad_kernel<T, SLICE, OTHERS>, plan.size, *args, plan.t);
    });
}

} // namespace cuda_plugin
