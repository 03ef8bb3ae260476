/* The gated delta rule, forward: the norms, each chunk's triangular inverse, the scan, and each chunk's results. */
#include "compute/cuda/delta_tiles.h"

namespace cuda_plugin::delta {

constexpr int UNIT_LANES = 8, BLOCK_UNITS = THREADS / UNIT_LANES;

/* A few lanes take one token's query or key. */
template <class T, int N> __global__ void __launch_bounds__(THREADS) units_kernel(const call<T> c) {
    constexpr int PACKS = KEYS / UNIT_LANES / N;
    const int token = static_cast<int>(blockIdx.x) * BLOCK_UNITS + thread() / UNIT_LANES;
    const int unit = static_cast<int>(blockIdx.y), left = thread() % UNIT_LANES * N;
    const int64_t from = static_cast<int64_t>(token) * c.qkv_width + unit * c.key_width;
    pack<N> x[PACKS];
    float squares = 0;
#pragma unroll
    for (int each = 0; each < PACKS; each++) {
        const int column = left + each * UNIT_LANES * N;
        x[each] = token < c.tokens && column < c.key_width ? load<T, N>(c.qkv, from + column) : pack<N>{};
        EACH_OF (N)
            squares += x[each].at[i] * x[each].at[i];
    }
    const float inverse_norm = 1 / sqrtf(lane_sum<UNIT_LANES>(squares) + DELTA_EPSILON);
    if (token >= c.tokens)
        return;
    if (left == 0)
        c.inverse_norms[c.row(unit, token)] = inverse_norm;
    const float factor = inverse_norm * (unit < c.key_heads() ? c.query_scale : 1);
#pragma unroll
    for (int each = 0; each < PACKS; each++) {
        const int column = left + each * UNIT_LANES * N;
        EACH_OF (N)
            x[each].at[i] *= factor;
        if (column < c.keys)
            store<T, N>(c.units, c.row(unit, token) * c.keys + column, x[each]);
    }
}

template <class T> struct inverse_shared {
    key_tile<T> k;
    tile<float, CHUNK<T>, CHUNK<T>> beta_l;
    token_gates alone[CHUNK<T>], gates[CHUNK<T>]; /* with each token's own decay, and with the sums */
};

/* Coarse parts are multiples of 2^-10 down to -128, where a decay is 0 already. So a float holds any sum of 64. */
DEVICE token_gates split_decay(const delta_gates &of_token) {
    const float log_alpha = of_token.log_alpha < -128 ? -128 : of_token.log_alpha;
    const float coarse = rintf(log_alpha * 0x1p10F) * 0x1p-10F;
    return {coarse, log_alpha - coarse, of_token.beta, 0};
}

DEVICE token_gates sum_decays(const token_gates *alone, int count) {
    token_gates own = {0, 0, alone[thread()].beta, 0}, later = {};
#pragma unroll 4
    for (int token = 0; token < count; token++) {
        const token_gates each = alone[token];
        if (token <= thread())
            own.coarse += each.coarse, own.fine += each.fine;
        else
            later.coarse += each.coarse, later.fine += each.fine;
    }
    own.to_end = later.gamma();
    return own;
}

/* Four lanes find one row of the inverse of I + `below` by substitution, from the diagonal leftwards. Of each 16
 * columns a lane holds four. */
template <class T, int SIDE> DEVICE void invert(T *inverse, const tile<float, SIDE, SIDE> &below, int count) {
    const int row = thread() / 4, left = thread() % 4 * 4, warp_top = thread() / WARP * (WARP / 4);
    if (warp_top >= count)
        return;
    pack<4> x[SIDE / 16];
#pragma unroll
    for (int run = 0; run < SIDE / 16; run++)
        EACH_OF (4)
            x[run].at[i] = 16 * run + left + i == row;
#pragma unroll
    for (int run = SIDE / 16 - 1; run >= 0; run--) {
#pragma unroll 1
        for (int holder = 16 * run <= warp_top ? 3 : -1; holder >= 0; holder--) {
#pragma unroll
            for (int held = 3; held >= 0; held--) {
                const float found = __shfl_sync(ALL_LANES, x[run].at[held], holder, 4);
#pragma unroll
                for (int earlier = 0; earlier <= run; earlier++) {
                    const pack<4> factors = load<float, 4>(below.at[16 * run + 4 * holder + held], 16 * earlier + left);
                    EACH_OF (4)
                        x[earlier].at[i] -= found * factors.at[i];
                }
            }
        }
    }
    EACH_OF (SIDE / 16)
        if (row < count)
            store<T, 4>(inverse, row * SIDE + 16 * i + left, x[i]);
}

template <class T> __global__ void __launch_bounds__(THREADS) inverse_kernel(const call<T> c) {
    auto &s = shared_as<inverse_shared<T>>();
    const chunk own = chunk_of_block(c);
    const int head = static_cast<int>(blockIdx.y);
    if (own.count <= 0)
        return;
    start_units(s.k, c, own, c.key_heads() + head / c.group);
    if (thread() < own.count)
        s.alone[thread()] = split_decay(c.gates_of(head, own.first + thread()));
    await_tiles();
    if (thread() < own.count)
        c.gates[c.row(head, own.first + thread())] = s.gates[thread()] = sum_decays(s.alone, own.count);
    const place at = triangle_place<T>(own);
    auto beta_l = key_products(c, at, s.k, s.k);
    __syncthreads();
    EACH_IN_FRAGMENT (CHUNK<T> / COLUMN_WARPS<T>) {
        const int row = at.row(e), column = at.column(part, e);
        beta_l.at[part][e] *=
            column < row && row < own.count ? s.gates[row].beta * decay(s.gates, own, row, column) : 0;
    }
    write_fragment(s.beta_l, at, beta_l);
    __syncthreads();
    invert(c.inverses + c.row(head, own.first) * CHUNK<T>, s.beta_l, own.count);
}

/* The scan runs both ways, over the same three products. With T the triangular inverse:
 *
 *     forward    U = T beta (V - gamma K S)      S = gamma[last] S + K^T (D[last] U)
 *     backward   dU = T^T (dU + D[last] K dS)    dS = gamma[last] dS - K^T (gamma beta dU) + the results' part
 *
 * A chunk's operands arrive while the one before is worked. */
template <class T> struct scan_stage {
    key_tile<T> k;
    square_tile<T> inverse;
    value_tile<T> x; /* V or dU, and then what T multiplies */
    token_gates gates[CHUNK<T>];
};

template <class T> struct scan_shared {
    scan_stage<T> stages[2];
    state_tile<T> state;
    value_tile<T> change; /* what K^T multiplies */
};

template <class T, bool BACKWARD> struct scan {
    const call<T> &c;
    scan_shared<T> &s;
    int head, left;
    fragment<SLICE> state;

    DEVICE void start(scan_stage<T> &to, const chunk &own) const {
        start_units(to.k, c, own, c.key_heads() + head / c.group);
        start_load(to.inverse, c.inverses + c.row(head, own.first) * CHUNK<T>, CHUNK<T>, own.count, CHUNK<T>);
        if constexpr (BACKWARD)
            start_values(to.x, c, own, c.u_grads, head, left);
        else
            start_load(to.x, c.qkv + c.value_at(head, own.first) + left, c.qkv_width, own.count, c.value_width - left,
                       c.aligned);
        start_gates(to.gates, c, own, head);
    }

    /* Whether the state that comes into the chunk may be other than zero, and whether the one it leaves is wanted. */
    DEVICE bool enters(const chunk &own) const { return BACKWARD ? own.has_next : own.has_state; }

    DEVICE bool leaves(const chunk &own) const { return BACKWARD ? own.has_state : own.has_next; }

    DEVICE void publish(const chunk &own) const {
        T *kept =
            BACKWARD ? c.state_grads + c.state_at(head, own.first + CHUNK<T>) : c.states + c.state_at(head, own.first);
        write_fragment(s.state, state_place(c), state);
        write_fragment(kept + left, c.values, c.keys, SLICE, state_place(c), state);
    }

    DEVICE void solve(scan_stage<T> &stage, const chunk &own) const {
        const place at = token_place<T, SLICE>(own, SLICE);
        const token_gates gates[2] = {stage.gates[at.row(0)], stage.gates[at.row(2)]};
        const float gamma[2] = {gates[0].gamma(), gates[1].gamma()};
        token_fragment<T, SLICE> known = {}, solved = {}, x = read_fragment<SLICE / COLUMN_WARPS<T>>(stage.x, at);
        if (enters(own))
            add_product<NEITHER>(known, at, stage.k, s.state, 0, c.keys);
        EACH_IN_FRAGMENT (SLICE / COLUMN_WARPS<T>)
            x.at[part][e] = BACKWARD ? x.at[part][e] + gates[e / 2].to_end * known.at[part][e]
                                     : gates[e / 2].beta * (x.at[part][e] - gamma[e / 2] * known.at[part][e]);
        write_fragment(stage.x, at, x);
        __syncthreads();
        add_triangle_product<BACKWARD ? LEFT : NEITHER>(solved, at, own, stage.inverse, stage.x);
        write_fragment((BACKWARD ? c.u_grads : c.u) + c.row(head, own.first) * c.values + left, c.values, own.count,
                       SLICE, at, solved);
        if constexpr (BACKWARD) {
            scale_rows(solved, gates[0].beta, gates[1].beta);
            write_fragment(c.qkv_grad + c.value_at(head, own.first) + left, c.qkv_width, own.count,
                           c.value_width - left, at, solved, c.aligned);
            scale_rows(solved, -gamma[0], -gamma[1]);
        } else {
            scale_rows(solved, gates[0].to_end, gates[1].to_end);
        }
        write_fragment(s.change, at, solved);
    }

    DEVICE void take(scan_stage<T> &stage, const chunk &own) {
        const place at = state_place(c);
        fragment<SLICE> of_results = {};
        if (BACKWARD && leaves(own) && !at.idle) /* its own lanes overwrite it in the next round */
            of_results = read_fragment<SLICE>(c.state_grads + c.state_at(head, own.first) + left, c.values, at);
        solve(stage, own);
        if (!leaves(own))
            return;
        __syncthreads();
        const float whole_decay = stage.gates[own.count - 1].gamma();
        EACH_IN_FRAGMENT (SLICE)
            state.at[part][e] = state.at[part][e] * whole_decay + of_results.at[part][e];
        add_product<LEFT>(state, at, stage.k, s.change, 0, own.depth());
    }
};

template <class T, bool BACKWARD> __global__ void __launch_bounds__(THREADS) scan_kernel(const call<T> c) {
    if (on_turing() != FOR_TURING<T>) /* never launched, and it could spill */
        return;
    auto &s = shared_as<scan_shared<T>>();
    const int record = static_cast<int>(blockIdx.x);
    const int chunks = (c.offsets[record + 1] - c.offsets[record] + CHUNK<T> - 1) / CHUNK<T>;
    scan<T, BACKWARD> run = {c, s, static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.z) * SLICE, {}};
    chunk next = chunk_of_record(c, record, BACKWARD ? max(chunks - 1, 0) : 0);
    run.start(s.stages[0], next);
    for (int round = 0; round < chunks; round++) {
        const chunk own = next;
        next = chunk_of_record(c, record, BACKWARD ? chunks - 2 - round : round + 1);
        if (run.enters(own))
            run.publish(own);
        await_tiles();
        if (round + 1 < chunks)
            run.start(s.stages[(round + 1) % 2], next);
        run.take(s.stages[round % 2], own);
    }
}

template <class T> struct results_shared {
    reading<T> read;
    state_tile<T> states[2];
    value_tile<T> u[2];
};

template <class T> __global__ void __launch_bounds__(THREADS) results_kernel(const call<T> c) {
    auto &s = shared_as<results_shared<T>>();
    const chunk own = chunk_of_block(c);
    const int head = static_cast<int>(blockIdx.y);
    if (own.count <= 0)
        return;
    const auto start_slice = [&](int left) {
        start_values(s.u[left / SLICE % 2], c, own, c.u, head, left);
        if (own.has_state)
            start_state(s.states[left / SLICE % 2], c, c.states, head, own.first, left);
    };
    start_slice(0);
    s.read.prepare(c, own, head);
    for (int left = 0; left < c.values; left += SLICE) {
        await_tiles();
        if (left + SLICE < c.values)
            start_slice(left + SLICE);
        const place at = token_place<T, SLICE>(own, c.value_width - left);
        token_fragment<T, SLICE> out = {};
        if (own.has_state)
            add_product<NEITHER>(out, at, s.read.q, s.states[left / SLICE % 2], 0, c.keys);
        add_triangle_product<NEITHER>(out, at, own, s.read.p, s.u[left / SLICE % 2]);
        write_fragment(c.out + c.out_at(head, own.first) + left, c.heads * c.value_width, own.count,
                       c.value_width - left, at, out, c.aligned);
    }
}

template <class T> static extents scan_extents(const call<T> &c) {
    return {dim3(c.records, c.heads, c.values / SLICE), THREADS, sizeof(scan_shared<T>)};
}

template <class T> void make_states(const device *on, const call<T> &c) {
    const dim3 units(blocks_for(c.tokens, BLOCK_UNITS), blocks_for(2 * c.layout.key_heads, 1));
    launch(on, c.aligned ? units_kernel<T, 16 / sizeof(T)> : units_kernel<T, 1>, {units, THREADS}, c);
    launch(on, inverse_kernel<T>, block_for_each_chunk<inverse_shared<T>>(c, c.heads), c);
    launch(on, scan_kernel<T, false>, scan_extents(c), c);
}

template <class T> void scan_backward(const device *on, const call<T> &c) {
    launch(on, scan_kernel<T, true>, scan_extents(c), c);
}

#define INSTANTIATE(T)                                          \
    template void make_states(const device *, const call<T> &); \
    template void scan_backward(const device *, const call<T> &);
INSTANTIATE(float)
INSTANTIATE(bf16)
INSTANTIATE(fp16)
#if OLDEST_CAPABILITY < 80
INSTANTIATE(turing_fp16)
#endif

static void run_forward(const device *on, const delta_rule_args &forward) {
    delta_rule_grad_args args = {};
    args.forward = forward;
    with_chunk_type(on, [&](auto chosen) {
        using T = typename decltype(chosen)::T;
        const call<T> c = call_for<T>(on, args);
        make_states(on, c);
        launch(on, results_kernel<T>, block_for_each_chunk<results_shared<T>>(c, c.heads), c);
    });
}

} // namespace cuda_plugin::delta

void cuda_plugin::cuda_delta_rule(device *on, const delta_rule_args *args) {
    delta::run_forward(on, *args);
}
