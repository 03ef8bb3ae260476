/* The gated delta rule, backward. The states are made again. Then each chunk works out what its results give dU and
 * dS, the scan completes the two, and each chunk finds the rest from them. With dS that of the state after the chunk:
 *
 *     dV = dW = beta dU,  dP = dOut U^T,  dL = -dW U^T
 *     dQ = gamma dOut S^T + (D * dP) K
 *     dK = -gamma dW S^T + D[last] U dS^T + (D * dP)^T Q + (D * dL + (D * dL)^T) K */
#include "compute/cuda/delta_tiles.h"

namespace cuda_plugin::delta {

template <class T> struct results_grad_shared {
    reading<T> read;
    value_tile<T> out_grad[2];
};

/* dU = P^T dOut, and the gradient of the state before the chunk is (gamma Q)^T dOut. */
template <class T> __global__ void __launch_bounds__(THREADS) results_grad_kernel(const call<T> c) {
    auto &s = shared_as<results_grad_shared<T>>();
    const chunk own = chunk_of_block(c);
    const int head = static_cast<int>(blockIdx.y);
    if (own.count <= 0)
        return;
    start_out_grad(s.out_grad[0], c, own, head, 0);
    s.read.prepare(c, own, head);
    for (int left = 0; left < c.values; left += SLICE) {
        await_tiles();
        if (left + SLICE < c.values)
            start_out_grad(s.out_grad[(left / SLICE + 1) % 2], c, own, head, left + SLICE);
        const value_tile<T> &out_grad = s.out_grad[left / SLICE % 2];
        const place at = token_place<T, SLICE>(own, c.value_width - left);
        token_fragment<T, SLICE> u_grad = {};
        add_triangle_product<LEFT>(u_grad, at, own, s.read.p, out_grad);
        write_fragment(c.u_grads + c.row(head, own.first) * c.values + left, c.values, own.count, SLICE, at, u_grad);
        if (!own.has_state)
            continue;
        fragment<SLICE> state_grad = {};
        add_product<LEFT>(state_grad, state_place(c), s.read.q, out_grad, 0, own.depth());
        write_fragment(c.state_grads + c.state_at(head, own.first) + left, c.values, c.keys, SLICE, state_place(c),
                       state_grad);
    }
}

template <class T> struct slice_operands {
    value_tile<T> out_grad, u_grad, u[2];
    state_tile<T> state, state_grad;
};

/* The gradient of log(alpha) at a token is the sum over all paths that decay there, of each path's part in the loss.
 * Summing just those, rather than taking differences of running sums, keeps it exact under strong decay. */
template <class T> struct score_operands {
    square_tile<T> p_grad, l_grad; /* times D */
    /* A row has the paths to its token: from the state before the chunk, as each column of warps has summed them, and
     * then from each earlier token. The token's own column has dU . U instead, for the gradient of b. */
    float paths[CHUNK<T>][COLUMN_WARPS<T> + CHUNK<T> + 1];
    float onward[COLUMN_WARPS<T>][CHUNK<T>]; /* from each token to the state after the chunk */
    float across[WARPS];                     /* from the one state to the other, before the decay */
};

template <class T> struct inputs_grad_shared {
    key_tile<T> q, k;
    token_gates gates[CHUNK<T>];
    float along[2][COLUMN_WARPS<T>][CHUNK<T>]; /* q . dQ and k . dK */
    union {
        slice_operands<T> slice;
        score_operands<T> scores;
    };
};

/* A block takes all the value heads of a key head, which add to its dQ and dK in order. */
template <class T> struct inputs_grad {
    static constexpr int KEY_COLUMNS = KEYS / COLUMN_WARPS<T>, TOKEN_COLUMNS = CHUNK<T> / COLUMN_WARPS<T>;

    /* One value head's sums over its slices. The floats are a lane's share, for its two rows. */
    struct head_sums {
        fragment<TOKEN_COLUMNS> p_grad, u_grad_u;
        float from_state[2], onward[2], across;
    };

    const call<T> &c;
    inputs_grad_shared<T> &s;
    chunk own;
    place in_keys, in_triangle;
    fragment<KEY_COLUMNS> q_grad, k_grad;

    template <int COLUMNS>
    DEVICE static void add_row_products(float (&sums)[2], const fragment<COLUMNS> &grad, const key_tile<T> &units,
                                        const place &at) {
        const auto unit = read_fragment<COLUMNS>(units, at);
        EACH_IN_FRAGMENT (COLUMNS)
            sums[e / 2] += grad.at[part][e] * unit.at[part][e];
    }

    /* grad += factor * x state^T, and `paths` gains that term's products with the units. The term is formed in pieces,
     * for want of registers. */
    DEVICE void through_state(fragment<KEY_COLUMNS> &grad, float (&paths)[2], const key_tile<T> &units,
                              const value_tile<T> &x, const state_tile<T> &state, float upper, float lower) const {
        constexpr int PIECE = 32;
        EACH_OF (KEY_COLUMNS / PIECE) {
            const place at = {in_keys.top, in_keys.left + i * PIECE, in_keys.idle};
            fragment<PIECE> term = {};
            add_product<RIGHT>(term, at, x, state, 0, SLICE);
            scale_rows(term, upper, lower);
            add_row_products(paths, term, units, at);
            EACH_IN_FRAGMENT (PIECE)
                grad.at[i * PIECE / 8 + part][e] += term.at[part][e];
        }
    }

    DEVICE value_tile<T> &u_at(int left) const { return s.slice.u[left / SLICE % 2]; }

    /* What add_before needs beside U. */
    DEVICE void start_before(int head, int left) const {
        start_out_grad(s.slice.out_grad, c, own, head, left);
        start_values(s.slice.u_grad, c, own, c.u_grads, head, left);
        if (own.has_state)
            start_state(s.slice.state, c, c.states, head, own.first, left);
    }

    /* A slice's terms within the chunk, and those of the state before it. */
    DEVICE void add_before(head_sums &sums, int left) {
        const slice_operands<T> &in = s.slice;
        add_product<RIGHT>(sums.p_grad, in_triangle, in.out_grad, u_at(left), 0, SLICE);
        add_product<RIGHT>(sums.u_grad_u, in_triangle, in.u_grad, u_at(left), 0, SLICE);
        if (!own.has_state)
            return;
        const token_gates upper = s.gates[in_keys.row(0)], lower = s.gates[in_keys.row(2)];
        through_state(q_grad, sums.from_state, s.q, in.out_grad, in.state, upper.gamma(), lower.gamma());
        through_state(k_grad, sums.from_state, s.k, in.u_grad, in.state, -upper.gamma() * upper.beta,
                      -lower.gamma() * lower.beta);
    }

    /* Those of the state after it. The earlier state's tile is being overwritten by now. */
    DEVICE void add_after(head_sums &sums, int head, int left) {
        through_state(k_grad, sums.onward, s.k, u_at(left), s.slice.state_grad, s.gates[in_keys.row(0)].to_end,
                      s.gates[in_keys.row(2)].to_end);
        const place at = state_place(c);
        if (!own.has_state || at.idle)
            return;
        const auto state = read_fragment<SLICE>(c.states + c.state_at(head, own.first) + left, c.values, at);
        const auto state_grad = read_fragment<SLICE>(s.slice.state_grad, at);
        EACH_IN_FRAGMENT (SLICE)
            sums.across += state.at[part][e] * state_grad.at[part][e];
    }

    /* Two whole slices would not fit, so each half's operands arrive while the other half is worked. */
    DEVICE void add_slices(head_sums &sums, int head) {
        start_before(head, 0);
        start_values(u_at(0), c, own, c.u, head, 0);
        for (int left = 0, next = SLICE; left < c.values; left = next, next += SLICE) {
            await_tiles();
            if (own.has_next)
                start_state(s.slice.state_grad, c, c.state_grads, head, own.first + CHUNK<T>, left);
            if (next < c.values)
                start_values(u_at(next), c, own, c.u, head, next);
            add_before(sums, left);
            await_tiles();
            if (next < c.values)
                start_before(head, next);
            if (own.has_next)
                add_after(sums, head, left);
        }
    }

    /* Fills s.scores. */
    DEVICE void share_scores(head_sums &sums) const {
        const auto q_k = key_products(c, in_triangle, s.q, s.k), k_k = key_products(c, in_triangle, s.k, s.k);
        EACH_IN_FRAGMENT (TOKEN_COLUMNS) {
            const int row = in_triangle.row(e), column = in_triangle.column(part, e);
            const float beta = s.gates[row].beta, factor = decay(s.gates, own, row, column);
            float &p_grad = sums.p_grad.at[part][e], &l_grad = sums.u_grad_u.at[part][e];
            const float u_grad_u = l_grad;
            p_grad *= factor;
            l_grad *= column < row ? -beta * factor : 0;
            s.scores.paths[row][COLUMN_WARPS<T> + column] =
                column == row ? u_grad_u : p_grad * q_k.at[part][e] + l_grad * k_k.at[part][e];
        }
        write_fragment(s.scores.p_grad, in_triangle, sums.p_grad);
        write_fragment(s.scores.l_grad, in_triangle, sums.u_grad_u);
        EACH_OF (2) {
            const float from_state = lane_sum<4>(sums.from_state[i]), onward = lane_sum<4>(sums.onward[i]);
            if (lane() % 4 == 0) {
                s.scores.paths[in_keys.row(2 * i)][column_warp<T>()] = from_state;
                s.scores.onward[column_warp<T>()][in_keys.row(2 * i)] = onward;
            }
        }
        const float across = lane_sum(sums.across);
        if (lane() == 0)
            s.scores.across[thread() / WARP] = across;
    }

    /* A thread sums a column upwards, so that each row has the paths to its token and to all that follows it. */
    DEVICE void gather_paths() const {
        const int source = thread() - COLUMN_WARPS<T>; /* a token, or the state if negative */
        if (source >= own.count)
            return;
        float sum = 0;
        if (thread() == 0) {
            EACH_OF (WARPS)
                sum += s.scores.across[i];
            sum *= s.gates[own.count - 1].gamma();
        } else if (source >= 0) {
            EACH_OF (COLUMN_WARPS<T>)
                sum += s.scores.onward[i][source];
        }
#pragma unroll 4
        for (int row = own.count - 1; row > max(source, -1); row--)
            s.scores.paths[row][thread()] = sum += s.scores.paths[row][thread()];
    }

    DEVICE void write_gate_grads(int head) const {
        if (thread() >= own.count)
            return;
        const int token = own.first + thread();
        const delta_gates gates = c.gates_of(head, token);
        float log_alpha_grad = 0;
#pragma unroll 4
        for (int column = 0; column < COLUMN_WARPS<T> + thread(); column++)
            log_alpha_grad += s.scores.paths[thread()][column];
        c.ab_grad[c.a_at(head, token)] = narrow<T>(log_alpha_grad * gates.slope);
        c.ab_grad[c.a_at(head, token) + c.heads] =
            narrow<T>(s.scores.paths[thread()][COLUMN_WARPS<T> + thread()] * (1 - gates.beta));
        c.terms[c.row(head, token)] = log_alpha_grad * gates.log_alpha;
        c.terms[c.row(c.heads + head, token)] = log_alpha_grad * gates.slope;
    }

    DEVICE void add_head(int head) {
        head_sums sums = {};
        start_gates(s.gates, c, own, head);
        add_slices(sums, head);
        __syncthreads();
        share_scores(sums);
        __syncthreads();
        gather_paths();
        add_triangle_product<NEITHER>(q_grad, in_keys, own, s.scores.p_grad, s.k);
        add_triangle_product<LEFT>(k_grad, in_keys, own, s.scores.p_grad, s.q);
        add_triangle_product<NEITHER>(k_grad, in_keys, own, s.scores.l_grad, s.k);
        add_triangle_product<LEFT>(k_grad, in_keys, own, s.scores.l_grad, s.k);
        __syncthreads();
        write_gate_grads(head);
        __syncthreads();
    }

    /* Through the norm. `unit` counts as for start_units. */
    DEVICE void write_unit_grads(fragment<KEY_COLUMNS> &grad, const key_tile<T> &units, int unit, float scale) const {
        auto &of_warps = s.along[unit >= c.key_heads()];
        float along[2] = {}, factors[2];
        add_row_products(along, grad, units, in_keys);
        EACH_OF (2) {
            along[i] = lane_sum<4>(along[i]);
            if (lane() % 4 == 0)
                of_warps[column_warp<T>()][in_keys.row(2 * i)] = along[i];
        }
        __syncthreads();
        EACH_OF (2) {
            const int row = in_keys.row(2 * i);
            along[i] = 0;
            for (const float(&of_warp)[CHUNK<T>] : of_warps)
                along[i] += of_warp[row];
            along[i] /= scale * scale;
            factors[i] = row < own.count ? scale * c.inverse_norms[c.row(unit, own.first + row)] : 0;
        }
        const auto values = read_fragment<KEY_COLUMNS>(units, in_keys);
        EACH_IN_FRAGMENT (KEY_COLUMNS)
            grad.at[part][e] = (grad.at[part][e] - along[e / 2] * values.at[part][e]) * factors[e / 2];
        write_fragment(c.qkv_grad + static_cast<int64_t>(own.first) * c.qkv_width + unit * c.key_width, c.qkv_width,
                       own.count, c.key_width, in_keys, grad, c.aligned);
    }
};

template <class T> __global__ void __launch_bounds__(THREADS, 1) inputs_grad_kernel(const call<T> c) {
    if (on_turing() != FOR_TURING<T>) /* never launched, and it could spill */
        return;
    auto &s = shared_as<inputs_grad_shared<T>>();
    const chunk own = chunk_of_block(c);
    const int key_head = static_cast<int>(blockIdx.y);
    if (own.count <= 0)
        return;
    inputs_grad<T> run = {c, s, own, token_place<T, KEYS>(own, c.keys), triangle_place<T>(own), {}, {}};
    start_units(s.q, c, own, key_head);
    start_units(s.k, c, own, c.key_heads() + key_head);
    for (int head = key_head * c.group; head < (key_head + 1) * c.group; head++)
        run.add_head(head);
    run.write_unit_grads(run.q_grad, s.q, key_head, c.query_scale);
    run.write_unit_grads(run.k_grad, s.k, c.key_heads() + key_head, 1);
}

/* A block for each head, and for each of the two parameters. */
static __global__ void sum_terms_kernel(const float *terms, int tokens, float factor, float *a_log_grad,
                                        float *dt_bias_grad) {
    float *gradient = blockIdx.y ? dt_bias_grad : a_log_grad, sum = 0;
    if (!gradient)
        return;
    terms += static_cast<int64_t>(blockIdx.y * gridDim.x + blockIdx.x) * tokens;
    for (int token = thread(); token < tokens; token += THREADS)
        sum += terms[token];
    sum = block_sum(sum);
    if (thread() == 0)
        gradient[blockIdx.x] += factor * sum;
}

static void run_backward(const device *on, const delta_rule_grad_args &args) {
    with_chunk_type(on, [&](auto chosen) {
        using T = typename decltype(chosen)::T;
        const call<T> c = call_for<T>(on, args);
        make_states(on, c);
        launch(on, results_grad_kernel<T>, block_for_each_chunk<results_grad_shared<T>>(c, c.heads), c);
        scan_backward(on, c);
        launch(on, inputs_grad_kernel<T>, block_for_each_chunk<inputs_grad_shared<T>>(c, c.heads / c.group), c);
        if (args.a_log_grad || args.dt_bias_grad)
            launch(on, sum_terms_kernel, {dim3(c.heads, 2), THREADS}, c.terms, c.tokens, args.factor, args.a_log_grad,
                   args.dt_bias_grad);
    });
}

} // namespace cuda_plugin::delta

void cuda_plugin::cuda_delta_rule_grad(device *on, const delta_rule_grad_args *args) {
    delta::run_backward(on, *args);
}
