/* What the gated delta rule's kernels share. delta_kernels.h has the formulas.
 *
 * Only the scan takes a record's chunks in order, with a block for each slice of a state's columns. Every other kernel
 * has a block for each chunk and head. A product's operands lie in shared memory, in the activations' type, and its
 * sums lie in fragments. The running state, the decays and the triangular inverse are worked in floats. */
#pragma once

#include "compute/cuda/fragments.h"
#include "compute/delta_workspace.h"

namespace cuda_plugin::delta {

constexpr int KEYS = DELTA_MOST_KEY_WIDTH, SLICE = DELTA_SLICE;
constexpr int WARPS = KEYS / WARP_ROWS, THREADS = WARPS * WARP;

template <class T> constexpr bool FOR_TURING = std::is_same_v<T, turing_fp16>;
template <class T> constexpr int CHUNK = DELTA_CHUNK(sizeof(T), FOR_TURING<T>);
/* How the warps share a result that has a row for each token. */
template <class T> constexpr int ROW_WARPS = CHUNK<T> / WARP_ROWS;
template <class T> constexpr int COLUMN_WARPS = WARPS / ROW_WARPS<T>;
template <class T, int COLUMNS> using token_fragment = fragment<COLUMNS / COLUMN_WARPS<T>>;

/* log(gamma) is `coarse` + `fine`. The coarse parts add exactly, so strong decay early in a chunk costs the later
 * differences no digits. */
struct alignas(16) token_gates {
    float coarse, fine, beta, to_end; /* the last is D[last] */

    DEVICE float gamma() const { return power_of_two((coarse + fine) * LOG2_E); }

    DEVICE float decay_since(const token_gates &earlier) const {
        return power_of_two(((coarse - earlier.coarse) + (fine - earlier.fine)) * LOG2_E);
    }
};

/* A launch's arguments, and the arrays of delta_workspace. */
template <class T> struct call {
    delta_layout layout;
    int tokens, records, heads, group;        /* value heads: all, and those of a key head */
    int key_width, value_width, keys, values; /* the last two are padded */
    int qkv_width;
    float query_scale;
    bool aligned; /* the activations, for 16-byte copies */
    const int32_t *offsets;
    const T *qkv, *ab, *out_grad;
    const float *a_log, *dt_bias;
    T *out, *qkv_grad, *ab_grad;
    T *units, *inverses, *u, *u_grads, *states, *state_grads;
    float *inverse_norms, *terms;
    token_gates *gates;

    DEVICE int64_t row(int head, int token) const { return static_cast<int64_t>(head) * tokens + token; }

    DEVICE int key_heads() const { return static_cast<int>(layout.key_heads); }

    DEVICE int64_t state_at(int head, int token) const {
        return (static_cast<int64_t>(token / CHUNK<T>) * heads + head) * keys * values;
    }

    DEVICE int64_t value_at(int head, int token) const {
        return static_cast<int64_t>(token) * qkv_width + 2 * key_heads() * key_width + head * value_width;
    }

    DEVICE int64_t out_at(int head, int token) const {
        return (static_cast<int64_t>(token) * heads + head) * value_width;
    }

    DEVICE int64_t a_at(int head, int token) const { return static_cast<int64_t>(token) * 2 * heads + head; }

    DEVICE delta_gates gates_of(int head, int token) const {
        return delta_gates_of(widen(ab[a_at(head, token)]), widen(ab[a_at(head, token) + heads]), a_log[head],
                              dt_bias[head]);
    }
};

struct chunk {
    int first, count; /* tokens of the pass; none in a spare slot */
    bool has_state, has_next;

    /* Its tokens, in whole steps of a product. */
    DEVICE int depth() const { return (count + 15) / 16 * 16; }
};

template <class T> DEVICE chunk chunk_of_record(const call<T> &c, int record, int number) {
    const int first = c.offsets[record] + number * CHUNK<T>, left = c.offsets[record + 1] - first;
    return {first, min(left, CHUNK<T>), number > 0, left > CHUNK<T>};
}

/* Records have slots as in attention, so that the grid follows from the numbers of tokens and records alone. */
template <class T> DEVICE chunk chunk_of_block(const call<T> &c) {
    const int slot = static_cast<int>(blockIdx.x);
    int record = 0;
    for (int beyond = c.records; beyond - record > 1;) {
        const int middle = (record + beyond) / 2;
        if (c.offsets[middle] / CHUNK<T> + middle <= slot)
            record = middle;
        else
            beyond = middle;
    }
    return chunk_of_record(c, record, slot - c.offsets[record] / CHUNK<T> - record);
}

DEVICE int thread() {
    return static_cast<int>(threadIdx.x);
}

/* ---- Tiles in shared memory ---- */

/* A row has 16 bytes more, which spreads the rows over the banks. */
template <class T, int ROWS, int COLUMNS> struct alignas(16) tile { T at[ROWS][COLUMNS + 16 / sizeof(T)]; };

template <class T> using key_tile = tile<T, CHUNK<T>, KEYS>;
template <class T> using value_tile = tile<T, CHUNK<T>, SLICE>;
template <class T> using square_tile = tile<T, CHUNK<T>, CHUNK<T>>;
template <class T> using state_tile = tile<T, KEYS, SLICE>;

template <class Shared> DEVICE Shared &shared_as() {
    static_assert(sizeof(Shared) <= 98 << 10, "with the static part, it must fit the 99 KiB of sm_86");
    return *reinterpret_cast<Shared *>(dynamic_shared_memory());
}

/* Starts to copy from[rows, columns], and fills the rest of the tile with zeros. */
template <class T, int ROWS, int COLUMNS>
DEVICE void start_load(tile<T, ROWS, COLUMNS> &to, const T *from, int stride, int rows, int columns,
                       bool aligned = true) {
    constexpr int N = 16 / sizeof(T), LANES = COLUMNS / N;
    const int column = thread() % LANES * N;
#pragma unroll 1
    for (int row = thread() / LANES; row < ROWS; row += THREADS / LANES) {
        T *at = &to.at[row][column];
        if (row >= rows || column >= columns)
            *reinterpret_cast<stored<uint32_t, 4> *>(at) = {};
        else if (aligned)
            start_copy(at, from + row * stride + column);
        else
            for (int i = 0; i < N; i++)
                at[i] = column + i < columns ? from[row * stride + column + i] : narrow<T>(0);
    }
}

/* `unit` counts the key heads' queries, then their keys. */
template <class T> DEVICE void start_units(key_tile<T> &to, const call<T> &c, const chunk &own, int unit) {
    start_load(to, c.units + c.row(unit, own.first) * c.keys, c.keys, own.count, c.keys);
}

/* The next three take the slice that starts at column `left`. */

template <class T>
DEVICE void start_values(value_tile<T> &to, const call<T> &c, const chunk &own, const T *array, int head, int left) {
    start_load(to, array + c.row(head, own.first) * c.values + left, c.values, own.count, SLICE);
}

template <class T>
DEVICE void start_out_grad(value_tile<T> &to, const call<T> &c, const chunk &own, int head, int left) {
    start_load(to, c.out_grad + c.out_at(head, own.first) + left, c.heads * c.value_width, own.count,
               c.value_width - left, c.aligned);
}

template <class T>
DEVICE void start_state(state_tile<T> &to, const call<T> &c, const T *array, int head, int token, int left) {
    start_load(to, array + c.state_at(head, token) + left, c.values, c.keys, SLICE);
}

template <class T> DEVICE void start_gates(token_gates *to, const call<T> &c, const chunk &own, int head) {
    if (thread() < own.count)
        start_copy(to + thread(), c.gates + c.row(head, own.first + thread()));
    else if (thread() < CHUNK<T>)
        to[thread()] = {};
}

/* D, which is 0 above the diagonal and past the chunk's end. */
DEVICE float decay(const token_gates *gates, const chunk &own, int row, int column) {
    return column <= row && row < own.count ? gates[row].decay_since(gates[column]) : 0;
}

/* ---- Products ---- */

/* Where a warp's fragment lies in a result. */
struct place {
    int top, left;
    bool idle; /* all of it is padding, or above a triangle */

    DEVICE int row(int e) const { return top + fragment_row(e); }

    DEVICE int column(int part, int e) const { return left + fragment_column(part, e); }
};

template <class T> DEVICE int column_warp() {
    return thread() / WARP / ROW_WARPS<T>;
}

template <class T, int COLUMNS> DEVICE place token_place(const chunk &own, int live_columns) {
    const int top = thread() / WARP % ROW_WARPS<T> * WARP_ROWS, left = column_warp<T>() * (COLUMNS / COLUMN_WARPS<T>);
    return {top, left, top >= own.count || left >= live_columns};
}

template <class T> DEVICE place triangle_place(const chunk &own) {
    place at = token_place<T, CHUNK<T>>(own, own.count);
    at.idle |= at.left >= at.top + WARP_ROWS;
    return at;
}

template <class T> DEVICE place state_place(const call<T> &c) {
    return {warp_first_row(), 0, warp_first_row() >= c.keys};
}

/* Which operands are stored as their transposes. */
enum { NEITHER = 0, LEFT = 1, RIGHT = 2 };

template <int TRANSPOSED, int COLUMNS, class A, class B>
DEVICE void add_float_product(fragment<COLUMNS> &sums, const place &at, const A &a, const B &b, int first, int end) {
#pragma unroll 2
    for (int p = first; p < end; p++) {
        EACH_IN_FRAGMENT (COLUMNS) {
            const int row = at.row(e), column = at.column(part, e);
            sums.at[part][e] += (TRANSPOSED & LEFT ? a.at[p][row] : a.at[row][p]) *
                                (TRANSPOSED & RIGHT ? b.at[column][p] : b.at[p][column]);
        }
    }
}

template <int TRANSPOSED, class T, int COLUMNS, class A, class B>
DEVICE void add_tensor_product(fragment<COLUMNS> &sums, const place &at, const A &a, const B &b, int first, int end) {
    /* The row and column that a lane gives load_matrices, for matrices that go down first, or across first. */
    const int down_row = lane() % 16, down_column = lane() / 16 * 8;
    const int across_row = lane() % 8 + lane() / 16 * 8, across_column = lane() / 8 % 2 * 8;
#pragma unroll 2
    for (int p = first; p < end; p += 16) {
        uint32_t left[4], right[4];
        if constexpr (TRANSPOSED & LEFT)
            load_matrices<true>(left, &a.at[p + across_row][at.top + across_column]);
        else
            load_matrices<false>(left, &a.at[at.top + down_row][p + down_column]);
        if constexpr (COLUMNS == 8) { /* the two later matrices repeat the others */
            if constexpr (TRANSPOSED & RIGHT)
                load_matrices<false>(right, &b.at[at.left + lane() % 8][p + across_column]);
            else
                load_matrices<true>(right, &b.at[p + down_row][at.left]);
            tensor_product<T>(sums.at[0], left, right[0], right[1]);
        }
        EACH_OF (COLUMNS / 16) {
            if constexpr (TRANSPOSED & RIGHT)
                load_matrices<false>(right, &b.at[at.left + 16 * i + across_row][p + across_column]);
            else
                load_matrices<true>(right, &b.at[p + down_row][at.left + 16 * i + down_column]);
            tensor_product<T>(sums.at[2 * i], left, right[0], right[1]);
            tensor_product<T>(sums.at[2 * i + 1], left, right[2], right[3]);
        }
    }
}

/* sums += the warp's part of a b, over the depths from `first` to `end`, which are multiples of 16. */
template <int TRANSPOSED, int COLUMNS, class T, int A_ROWS, int A_COLUMNS, class B>
DEVICE void add_product(fragment<COLUMNS> &sums, const place &at, const tile<T, A_ROWS, A_COLUMNS> &a, const B &b,
                        int first, int end) {
    if (at.idle)
        return;
    if constexpr (std::is_same_v<T, float>)
        add_float_product<TRANSPOSED>(sums, at, a, b, first, end);
    else
        add_tensor_product<TRANSPOSED, T>(sums, at, a, b, first, end);
}

/* The same for an `a` that is zero above its diagonal, or for its transpose. */
template <int TRANSPOSED, int COLUMNS, class A, class B>
DEVICE void add_triangle_product(fragment<COLUMNS> &sums, const place &at, const chunk &own, const A &a, const B &b) {
    add_product<TRANSPOSED>(sums, at, a, b, TRANSPOSED ? at.top : 0, TRANSPOSED ? own.depth() : at.top + WARP_ROWS);
}

/* Each token's row of `a` times each earlier one's of `k`, at a triangle_place. */
template <class T>
DEVICE token_fragment<T, CHUNK<T>> key_products(const call<T> &c, const place &at, const key_tile<T> &a,
                                                const key_tile<T> &k) {
    token_fragment<T, CHUNK<T>> sums = {};
    add_product<RIGHT>(sums, at, a, k, 0, c.keys);
    return sums;
}

/* ---- Fragments to and from memory ---- */

template <int COLUMNS> DEVICE void scale_rows(fragment<COLUMNS> &sums, float upper, float lower) {
    EACH_IN_FRAGMENT (COLUMNS)
        sums.at[part][e] *= e < 2 ? upper : lower;
}

/* The warp's part of a matrix that holds all of it. */
template <int COLUMNS, class T> DEVICE fragment<COLUMNS> read_fragment(const T *from, int stride, const place &at) {
    fragment<COLUMNS> values;
    EACH_IN_FRAGMENT (COLUMNS)
        values.at[part][e] = load<T, 2>(from, at.row(e) * stride + at.column(part, e & 2)).at[e % 2];
    return values;
}

template <int COLUMNS, class T, int ROWS, int WIDTH>
DEVICE fragment<COLUMNS> read_fragment(const tile<T, ROWS, WIDTH> &from, const place &at) {
    return read_fragment<COLUMNS>(reinterpret_cast<const T *>(&from), sizeof from.at[0] / sizeof(T), at);
}

/* As much of it as lies in to[rows, columns]. */
template <int COLUMNS, class T>
DEVICE void write_fragment(T *to, int stride, int rows, int columns, const place &at, const fragment<COLUMNS> &values,
                           bool aligned = true) {
    EACH_IN_FRAGMENT (COLUMNS) {
        const int row = at.row(e), column = at.column(part, e);
        if (row >= rows || column >= columns)
            continue;
        if (!aligned)
            to[row * stride + column] = narrow<T>(values.at[part][e]);
        else if (e % 2 == 0)
            store_pair(to + row * stride + column, values.at[part][e], values.at[part][e | 1]);
    }
}

template <int COLUMNS, class T, int ROWS, int WIDTH>
DEVICE void write_fragment(tile<T, ROWS, WIDTH> &to, const place &at, const fragment<COLUMNS> &values) {
    EACH_IN_FRAGMENT (COLUMNS)
        if (e % 2 == 0)
            store_pair(&to.at[at.row(e)][at.column(part, e)], values.at[part][e], values.at[part][e | 1]);
}

/* What the result and its gradient both start from: P, and Q with its rows times gamma. */
template <class T> struct reading {
    key_tile<T> q, k;
    square_tile<T> p;
    token_gates gates[CHUNK<T>];

    /* It waits for all copies. The caller must pass a barrier before it uses them. */
    DEVICE void prepare(const call<T> &c, const chunk &own, int head) {
        start_units(q, c, own, head / c.group);
        start_units(k, c, own, c.key_heads() + head / c.group);
        start_gates(gates, c, own, head);
        await_tiles();
        const place at = triangle_place<T>(own);
        auto scores = key_products(c, at, q, k);
        EACH_IN_FRAGMENT (CHUNK<T> / COLUMN_WARPS<T>)
            scores.at[part][e] *= decay(gates, own, at.row(e), at.column(part, e));
        write_fragment(p, at, scores);
        if (!own.has_state)
            return;
        __syncthreads();
        const place in_q = token_place<T, KEYS>(own, c.keys);
        auto decayed = read_fragment<KEYS / COLUMN_WARPS<T>>(q, in_q);
        scale_rows(decayed, gates[in_q.row(0)].gamma(), gates[in_q.row(2)].gamma());
        write_fragment(q, in_q, decayed);
    }
};

/* ---- On the host ---- */

/* Calls `body` with the activations' type. Floats do not fit Turing, as its traits say. */
template <class Body> void with_chunk_type(const device *on, const Body &body) {
    CHECK(!on->traits.lacks_delta_rule);
#if OLDEST_CAPABILITY < 80
    if (is_turing(on))
        return body(access<turing_fp16, 8>());
#endif
    with_type(on->activation_type, body);
}

template <class T> call<T> call_for(const device *on, const delta_rule_grad_args &args) {
    const delta_rule_args &forward = args.forward;
    const delta_shape &shape = forward.shape;
    const delta_layout &layout = shape.layout;
    const delta_workspace plan = delta_workspace_of(on, &shape, args.out_grad != nullptr);
    CHECK(layout.key_width <= KEYS && plan.bytes <= forward.workspace_floats * static_cast<int64_t>(sizeof(float)));
    char *const workspace = reinterpret_cast<char *>(forward.workspace);
    call<T> c = {};
    c.layout = layout;
    c.tokens = static_cast<int>(shape.tokens);
    c.records = static_cast<int>(shape.records);
    c.heads = static_cast<int>(layout.value_heads);
    c.group = static_cast<int>(layout.value_heads / layout.key_heads);
    c.key_width = static_cast<int>(layout.key_width);
    c.value_width = static_cast<int>(layout.value_width);
    c.keys = static_cast<int>(round_up(layout.key_width, DELTA_KEY_STEP));
    c.values = static_cast<int>(round_up(layout.value_width, SLICE));
    c.qkv_width = static_cast<int>(delta_qkv_width(&layout));
    c.query_scale = 1 / sqrtf(static_cast<float>(layout.key_width));
    c.aligned =
        alignment{{layout.key_width, layout.value_width}, {forward.qkv, forward.out, args.out_grad, args.qkv_grad}}
            .allows(16 / sizeof(T));
    c.offsets = forward.offsets;
    c.qkv = reinterpret_cast<const T *>(forward.qkv);
    c.ab = reinterpret_cast<const T *>(forward.ab);
    c.out_grad = reinterpret_cast<const T *>(args.out_grad);
    c.a_log = forward.a_log;
    c.dt_bias = forward.dt_bias;
    c.out = reinterpret_cast<T *>(forward.out);
    c.qkv_grad = reinterpret_cast<T *>(args.qkv_grad);
    c.ab_grad = reinterpret_cast<T *>(args.ab_grad);
    c.units = reinterpret_cast<T *>(workspace + plan.units);
    c.inverses = reinterpret_cast<T *>(workspace + plan.inverses);
    c.u = reinterpret_cast<T *>(workspace + plan.u);
    c.u_grads = reinterpret_cast<T *>(workspace + plan.u_grads);
    c.states = reinterpret_cast<T *>(workspace + plan.states);
    c.state_grads = reinterpret_cast<T *>(workspace + plan.state_grads);
    c.inverse_norms = reinterpret_cast<float *>(workspace + plan.inverse_norms);
    c.terms = reinterpret_cast<float *>(workspace + plan.terms);
    c.gates = reinterpret_cast<token_gates *>(workspace + plan.gates);
    return c;
}

template <class Shared, class T> extents block_for_each_chunk(const call<T> &c, int heads) {
    return {dim3(c.tokens / CHUNK<T> + c.records, heads), THREADS, sizeof(Shared)};
}

/* In delta_rule.cu. The first fills the workspace up to `states`. The second turns what the results alone give
 * `u_grads` and `state_grads` into their whole gradients, and writes the values'. */
template <class T> void make_states(const device *on, const call<T> &c);
template <class T> void scan_backward(const device *on, const call<T> &c);

} // namespace cuda_plugin::delta
