/* Our own attention, forward: a block owns queries, and keeps a running softmax while the keys pass. */
#include "compute/cuda/attention/tiles.h"

namespace cuda_plugin {

/* Teams share each tile among fewer queries, so their blocks have more warps. So do Turing's, which has room
 * for few blocks. */
constexpr int most_warps(bool teams, bool turing) {
    return teams || turing ? 8 : 4;
}

/* For the lane's two rows. `sum` is only this lane's share until the end. */
struct running_rows {
    float highest[2] = {-INFINITY, -INFINITY}, sum[2] = {0, 0};

    /* Turns scores into weights, and brings what was mixed so far to their scale. */
    template <int KEYS, int SLICE> DEVICE void absorb(fragment<KEYS> &scores, fragment<SLICE> &mixed) {
        float top[2] = {highest[0], highest[1]}, shift[2], shrink[2];
        EACH_IN_FRAGMENT (KEYS)
            top[e / 2] = fmaxf(top[e / 2], scores.at[part][e]);
        EACH_OF (2) {
            top[i] = fmaxf(top[i], __shfl_xor_sync(ALL_LANES, top[i], 1));
            top[i] = fmaxf(top[i], __shfl_xor_sync(ALL_LANES, top[i], 2));
            shift[i] = top[i] == -INFINITY ? 0 : top[i]; /* a row whose window has not begun */
            shrink[i] = power_of_two(highest[i] - shift[i]);
            sum[i] *= shrink[i];
            highest[i] = top[i];
        }
        EACH_IN_FRAGMENT (KEYS)
            sum[e / 2] += scores.at[part][e] = power_of_two(scores.at[part][e] - shift[e / 2]);
        EACH_IN_FRAGMENT (SLICE)
            mixed.at[part][e] *= shrink[e / 2];
    }
};

/* Writes a warp's rows of the result, and the log of each row's sum, which backward needs. */
template <class T, int SLICE>
DEVICE void store_rows(const attention_args &a, const tiling &t, const owned &own, int head, running_rows &rows,
                       const fragment<SLICE> &mixed) {
    const int64_t out_stride = a.shape.layout.heads * t.width, out_row = own.start + own.warp_first;
    const int live = own.length - own.warp_first;
    EACH_OF (2) {
        rows.sum[i] = lane_sum<4>(rows.sum[i]);
        if (t.slice_start == 0 && lane() % 4 == 0 && fragment_row(2 * i) < live)
            a.log_sum[head * a.shape.tokens + out_row + fragment_row(2 * i)] =
                (rows.highest[i] + log2f(rows.sum[i])) * LN_2;
    }
    store_fragment(t, reinterpret_cast<T *>(a.out) + out_row * out_stride + head * t.width, out_stride, live,
                   t.slice_start, mixed, 1 / rows.sum[0], 1 / rows.sum[1]);
}

/* Turns the products with the keys from `key` on into scores. */
template <class T, int KEYS>
DEVICE void score_products(const attention_layout &layout, const tiling &t, const scoring &score, const owned &own,
                           int key, fragment<KEYS> &weights) {
    cap_products<T>(layout, weights);
    if (!layout.alibi && t.sees_all(own.warp_first, WARP_ROWS, key, KEYS, own.length))
        EACH_IN_FRAGMENT (KEYS)
            weights.at[part][e] *= score.scale;
    else
        EACH_IN_FRAGMENT (KEYS)
            weights.at[part][e] = score(t, weights.at[part][e], own.warp_first + fragment_row(e),
                                        key + fragment_column(part, e), own.length);
}

/* Causal attention is compiled apart, since it has no registers to spare for what LOOKS_AHEAD needs. */
template <class T, int SLICE, int KEYS, bool TEAMS, bool LOOKS_AHEAD>
__global__ void __launch_bounds__(most_warps(TEAMS, COMPILING_FOR_TURING) * WARP, LOOKS_AHEAD ? 1 : 0)
    attention_kernel(const attention_args a, const tiling all) {
    tiling t = all.for_warp<SLICE, TEAMS>();
    t.ahead = LOOKS_AHEAD ? t.ahead : 0;
    const attention_layout &layout = a.shape.layout;
    /* Blocks start in the order of their numbers, and the longest should: late causal queries see most keys. */
    const owned own(a, t, static_cast<int>(gridDim.x - 1 - blockIdx.x));
    if (own.first >= own.length)
        return;
    const int head = static_cast<int>(blockIdx.y);
    const int64_t stride = attention_qkv_width(&layout);
    const head_columns at = attention_columns(&layout, head);
    const scoring score(layout, head);
    const T *record = reinterpret_cast<const T *>(a.qkv) + own.start * stride;
    T *queries = reinterpret_cast<T *>(dynamic_shared_memory()), *values = queries + block_rows() * t.pitch;
    /* Last, since a team adds up in their place and may need more. Turing overlaps no copy, so one tile serves both. */
    T *keys = on_turing() ? values : values + KEYS * t.pitch;
    uint32_t mask_keys[2];
    EACH_OF (2)
        mask_keys[i] =
            dropout_row_key(&a.mask, own.start + min(own.warp_first + fragment_row(2 * i), own.length - 1), head);

    /* The values arrive while the scores are formed, and the next keys while the values are mixed. */
    const int first_key = max(own.first - t.window + 1, 0), end_key = min(own.end() + t.ahead, own.length);
    load_tile(t, queries, record + at.query, stride, own.first, block_rows(), own.length);
    load_tile(t, keys, record + at.key, stride, first_key, KEYS, own.length);
    running_rows rows;
    fragment<SLICE> mixed = {};
    for (int key = first_key; key < end_key; key += KEYS) {
        await_tiles();
        if (!on_turing())
            load_tile(t, values, record + at.value, stride, key, KEYS, own.length);
        fragment<KEYS> weights = dot_products<KEYS>(t, queries, keys);
        if constexpr (TEAMS) {
            __syncthreads();
            add_up_team(t, weights, keys);
        }
        score_products<T>(layout, t, score, own, key, weights);
        rows.absorb(weights, mixed);
        if (a.mask.rate > 0)
            EACH_IN_FRAGMENT (KEYS)
                weights.at[part][e] *= dropout_factor(&a.mask, mask_keys[e / 2], key + fragment_column(part, e));
        await_tiles();
        if (on_turing()) {
            load_tile(t, values, record + at.value, stride, key, KEYS, own.length);
            __syncthreads();
            mix_rows(t, mixed, weights, values);
            __syncthreads();
        }
        if (key + KEYS < end_key)
            load_tile(t, keys, record + at.key, stride, key + KEYS, KEYS, own.length);
        if (!on_turing())
            mix_rows(t, mixed, weights, values);
    }
    store_rows<T>(a, t, own, head, rows, mixed);
}

void tiled_attention(device *on, const attention_args *args) {
    with_variant(on, args->shape.layout, [&](auto chosen) {
        using V = decltype(chosen);
        using T = typename V::T;
        constexpr int KEYS = (sizeof(T) == 2 ? 64 : 32) / (V::TEAMS ? 2 : 1);
        const attention_shape &shape = args->shape;
        tiling t = tiling_for<V>(shape, {args->qkv, args->out});
        int rows = most_warps(V::TEAMS, is_turing(on)) / t.team * WARP_ROWS;
        auto bytes = [&] {
            const size_t row_bytes = t.pitch * sizeof(T);
            return (rows + (is_turing(on) ? 0 : KEYS)) * row_bytes +
                   std::max(KEYS * row_bytes, V::TEAMS ? team_bytes(t.team, rows, KEYS) : 0);
        };
        while (rows > WARP_ROWS && (bytes() > limits_of(on).shared_bytes || rows / 2 >= shape.longest_record))
            rows /= 2;
        extents size = block_for_each_slot(shape, t, rows, V::SLICE);
        size.grid.y = blocks_for(shape.layout.heads, 1);
        size.shared_bytes = bytes();
        launch(on,
               t.ahead ? attention_kernel<T, V::SLICE, KEYS, V::TEAMS, true>
                       : attention_kernel<T, V::SLICE, KEYS, V::TEAMS, false>,
               size, *args, t);
    });
}

} // namespace cuda_plugin
