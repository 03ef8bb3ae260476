/* What attention's forward and backward kernels share.
 *
 * A block owns some tokens of one record, 16 for each warp, and the other side passes through shared memory in tiles.
 *
 * A warp has registers for the results in one *slice* of a head's columns. A head of more than 128 is shared by a
 * *team* of warps, which differ in threadIdx.y. Each multiplies its own slice, and the team adds up the dot products,
 * so nothing is computed twice. Floats have slices of 64, and up to 128 each gets a block, which works the scores out.
 */
#pragma once

#include "compute/cuda/fragments.h"

namespace cuda_plugin {

constexpr int WIDEST_WITHOUT_TEAM = 128;

DEVICE int block_rows() {
    return static_cast<int>(blockDim.x / WARP) * WARP_ROWS;
}

struct tiling {
    int width, padded; /* of a head; padded with zeros to a multiple of 16 */
    int pitch;         /* 16 bytes more, which spreads a tile's rows over the banks */
    int row_bits;      /* a block owns 1 << row_bits tokens */
    int window, ahead; /* a query sees window - 1 keys before it, and `ahead` after it */
    bool aligned;      /* for 16-byte copies */
    int team;          /* its number of warps; or 1 */
    /* From for_warp: the columns that it loads and takes dot products over, and where its slice starts. */
    int left, right, slice_start;

    template <int SLICE, bool TEAMS> DEVICE tiling for_warp() const {
        tiling own = *this;
        own.slice_start = static_cast<int>(TEAMS ? threadIdx.y : blockIdx.z) * SLICE;
        own.left = TEAMS ? own.slice_start : 0;
        own.right = TEAMS ? min(own.left + SLICE, padded) : padded;
        return own;
    }

    DEVICE bool leads_team() const { return left == 0; }

    /* Positions count from the record's start. */
    DEVICE int last_key(int query, int length) const { return ahead ? min(query + ahead, length - 1) : query; }

    DEVICE bool sees(int query, int key, int length) const {
        return key <= last_key(query, length) && query - key < window;
    }

    /* Whether a tile lies clear of the diagonal, the window's edges and the last key, and so needs no mask. */
    DEVICE bool sees_all(int query, int queries, int key, int keys, int length) const {
        return key + keys - 1 <= last_key(query, length) && query + queries - 1 - key < window;
    }
};

/* Turing's threads wait for what they copy, so each asks for AT_ONCE rows before it stores the first. */
template <int AT_ONCE, class T>
DEVICE void copy_tile(const tiling &t, T *tile, const T *record, int64_t stride, int first, int count, int length) {
    constexpr int N = 16 / sizeof(T), LANES = 8;
    using chunk = stored<uint32_t, 4>;
    const int down = static_cast<int>(blockDim.x / LANES);
#pragma unroll 1
    for (int column = t.left + static_cast<int>(threadIdx.x % LANES) * N; column < t.right; column += LANES * N) {
        const int live = column < t.width ? min(length - first, count) : 0;
#pragma unroll 1
        for (int top = static_cast<int>(threadIdx.x / LANES); top < count; top += AT_ONCE * down) {
            chunk chunks[AT_ONCE] = {};
            EACH_OF (AT_ONCE)
                if (top + i * down < live)
                    chunks[i] = *reinterpret_cast<const chunk *>(record + (first + top + i * down) * stride + column);
            EACH_OF (AT_ONCE)
                if (top + i * down < count)
                    *reinterpret_cast<chunk *>(tile + (top + i * down) * t.pitch + column) = chunks[i];
        }
    }
}

/* Starts to copy rows [first, first + count) of a record, with zeros from `length` on. */
template <int AT_ONCE = 4, class T>
DEVICE void load_tile(const tiling &t, T *tile, const T *record, int64_t stride, int first, int count, int length) {
    constexpr int N = 16 / sizeof(T), LANES = 8;
    if (on_turing() && t.aligned)
        return copy_tile<AT_ONCE>(t, tile, record, stride, first, count, length);
    for (int row = static_cast<int>(threadIdx.x / LANES); row < count; row += static_cast<int>(blockDim.x / LANES)) {
        const int live = first + row < length ? t.width : 0;
        for (int column = t.left + static_cast<int>(threadIdx.x % LANES) * N; column < t.right; column += LANES * N) {
            T *to = tile + row * t.pitch + column;
            const int64_t from = (first + row) * stride + column;
            if (t.aligned && column < live)
                start_copy(to, record + from);
            else
                for (int i = 0; i < N; i++)
                    to[i] = column + i < live ? record[from + i] : narrow<T>(0);
        }
    }
}

/* A tile that stays in global memory, since shared memory has no room for it. */
template <class T> struct distant_tile {
    const T *start;
    int64_t stride;
    int rows; /* that exist */
};

DEVICE float element(const tiling &t, const float *tile, int row, int column) {
    return tile[row * t.pitch + column];
}

template <class T> DEVICE float element(const tiling &t, const distant_tile<T> &tile, int row, int column) {
    return row < tile.rows && column < t.width ? widen(tile.start[row * tile.stride + column]) : 0;
}

DEVICE pack<4> four_elements(const tiling &t, const float *tile, int row, int column) {
    return load<float, 4>(tile, row * t.pitch + column);
}

DEVICE pack<4> four_elements(const tiling &t, const distant_tile<float> &tile, int row, int column) {
    if (t.aligned && row < tile.rows && column < t.width)
        return load<float, 4>(tile.start, row * tile.stride + column);
    pack<4> four;
    EACH_OF (4)
        four.at[i] = element(t, tile, row, column + i);
    return four;
}

/* What load_matrices would give of the warp's 16 rows, from column p on. */
template <class T> DEVICE void load_left(uint32_t (&out)[4], const tiling &t, const distant_tile<T> &tile, int p) {
    EACH_OF (4) {
        const int row = warp_first_row() + fragment_row(i % 2 * 2), column = p + fragment_column(i / 2, 0);
        if (t.aligned && row < tile.rows && column < t.width)
            out[i] = *reinterpret_cast<const uint32_t *>(tile.start + row * tile.stride + column);
        else
            out[i] = narrow_pair<T>(element(t, tile, row, column), element(t, tile, row, column + 1));
    }
}

/* The warp's 16 rows of `own`, each times every row of `other`. In a team it is this warp's term. */
template <int COLUMNS, class Tile, class T>
DEVICE fragment<COLUMNS> dot_products(const tiling &t, Tile own, const T *other) {
    fragment<COLUMNS> sums = {};
    if constexpr (std::is_same_v<T, float>) {
        for (int p = t.left; p < t.right; p += 4) {
            const pack<4> rows[2] = {four_elements(t, own, warp_first_row() + fragment_row(0), p),
                                     four_elements(t, own, warp_first_row() + fragment_row(2), p)};
            EACH_IN_FRAGMENT (COLUMNS) {
                const pack<4> column = load<float, 4>(other, fragment_column(part, e) * t.pitch + p);
                EACH_OF (4)
                    sums.at[part][e] += rows[e / 2].at[i] * column.at[i];
            }
        }
    } else {
        if constexpr (std::is_pointer_v<Tile>)
            own += (warp_first_row() + lane() % 16) * t.pitch + lane() / 16 * 8;
        other += (lane() % 8 + lane() / 16 * 8) * t.pitch + lane() / 8 % 2 * 8;
#pragma unroll(COMPILING_FOR_TURING ? 1 : 2)
        for (int p = t.left; p < t.right; p += 16) {
            uint32_t a[4], b[4];
            if constexpr (std::is_pointer_v<Tile>)
                load_matrices<false>(a, own + p);
            else
                load_left(a, t, own, p);
            EACH_OF (COLUMNS / 16) {
                load_matrices<false>(b, other + 16 * i * t.pitch + p);
                tensor_product<T>(sums.at[2 * i], a, b[0], b[1]);
                tensor_product<T>(sums.at[2 * i + 1], a, b[2], b[3]);
            }
        }
    }
    return sums;
}

/* What add_up_team needs for a block of so many rows. */
constexpr size_t team_bytes(int team, int rows, int columns) {
    return static_cast<size_t>(team) * rows * columns * sizeof(float);
}

/* Gives each warp the sum of its team's terms, with the same bits. The whole block must call, and a barrier must lie
 * between the call and any other use of `room`. */
template <int COLUMNS> DEVICE void add_up_team(const tiling &t, fragment<COLUMNS> &sums, void *room) {
    const int first = warp_first_row() * COLUMNS + lane() * 4, each = block_rows() * COLUMNS;
    EACH_OF (COLUMNS / 8)
        store<float, 4>(room, static_cast<int>(threadIdx.y) * each + first + i * WARP * 4,
                        {{sums.at[i][0], sums.at[i][1], sums.at[i][2], sums.at[i][3]}});
    __syncthreads();
    sums = {};
#pragma unroll 1
    for (int member = 0; member < t.team; member++) {
#pragma unroll
        for (int part = 0; part < COLUMNS / 8; part++) {
            const pack<4> term = load<float, 4>(room, member * each + first + part * WARP * 4);
            EACH_OF (4)
                sums.at[part][i] += term.at[i];
        }
    }
}

template <int SLICE, int ROWS>
DEVICE void mix_floats(const tiling &t, fragment<SLICE> &sums, const fragment<ROWS> &weights, const float *tile,
                       int live) {
#pragma unroll 1
    for (int holder = 0; holder < 4; holder++) {
#pragma unroll
        for (int row = 0; row < ROWS / 4; row++) { /* the holder's own */
            const float upper = __shfl_sync(ALL_LANES, weights.at[row / 2][row % 2], holder, 4);
            const float lower = __shfl_sync(ALL_LANES, weights.at[row / 2][row % 2 + 2], holder, 4);
            const float *from = tile + (row / 2 * 8 + holder * 2 + row % 2) * t.pitch;
            EACH_OF (SLICE / 8) {
                const pack<2> pair = 8 * i < live ? load<float, 2>(from, fragment_column(i, 0)) : pack<2>{};
#pragma unroll
                for (int e = 0; e < 4; e++)
                    sums.at[i][e] += (e < 2 ? upper : lower) * pair.at[e % 2];
            }
        }
    }
}

/* sums += weights[16, ROWS] times this warp's slice of tile[ROWS, head]. */
template <int SLICE, int ROWS, class T>
DEVICE void mix_rows(const tiling &t, fragment<SLICE> &sums, const fragment<ROWS> &weights, const T *tile) {
    const int left = t.slice_start, live = t.padded - left;
    if constexpr (std::is_same_v<T, float>) {
        mix_floats(t, sums, weights, tile + left, live);
    } else {
        tile += lane() % 16 * t.pitch + lane() / 16 * 8 + left;
#pragma unroll
        for (int step = 0; step < ROWS / 16; step++) {
            uint32_t a[4], b[4];
            EACH_OF (4) {
                const float *pair = weights.at[2 * step + i / 2] + i % 2 * 2;
                a[i] = narrow_pair<T>(pair[0], pair[1]);
            }
            EACH_OF (SLICE / 16) {
                if (16 * i >= live)
                    continue;
                load_matrices<true>(b, tile + 16 * step * t.pitch + 16 * i);
                tensor_product<T>(sums.at[2 * i], a, b[0], b[1]);
                tensor_product<T>(sums.at[2 * i + 1], a, b[2], b[3]);
            }
        }
    }
}

/* Stores the first `rows` rows from a head's column `left` on, the upper eight and the lower eight each with their
 * factor. */
template <int COLUMNS, class T>
DEVICE void store_fragment(const tiling &t, T *to, int64_t stride, int rows, int left, const fragment<COLUMNS> &sums,
                           float upper, float lower) {
    EACH_IN_FRAGMENT (COLUMNS) {
        const int column = left + fragment_column(part, e);
        if (e % 2 || fragment_row(e) >= rows || column >= t.width)
            continue;
        const float factor = e < 2 ? upper : lower, low = sums.at[part][e] * factor,
                    high = sums.at[part][e | 1] * factor;
        T *at = to + fragment_row(e) * stride + column;
        if (t.aligned) {
            store_pair(at, low, high);
            continue;
        }
        at[0] = narrow<T>(low);
        if (column + 1 < t.width)
            at[1] = narrow<T>(high);
    }
}

/* The tokens that a block owns. Record r has the *slots* from offsets[r] / rows + r on: one for each block that it
 * needs and at most one more, so that the grid follows from the numbers of tokens and records alone. */
struct owned {
    int64_t start; /* of the record */
    int length;
    int first, warp_first; /* positions in the record; past its end in a spare slot */

    owned() = default;

    DEVICE owned(const attention_args &a, const tiling &t, int slot) {
        int record = 0;
        for (int beyond = static_cast<int>(a.shape.records); beyond - record > 1;) {
            const int middle = (record + beyond) / 2;
            if ((a.offsets[middle] >> t.row_bits) + middle <= slot)
                record = middle;
            else
                beyond = middle;
        }
        const int offset = a.offsets[record];
        start = offset;
        length = a.offsets[record + 1] - offset;
        /* offsets[0] is 0. A compiler that knows the low bits of `first` keeps more in registers, and wide teams spill.
         */
        first = a.offsets[0] + (slot - (offset >> t.row_bits) - record) * block_rows();
        warp_first = first + warp_first_row();
    }

    DEVICE int end() const { return min(first + block_rows(), length); }
};

/* A head's part of the scores, in powers of two. */
struct scoring {
    float scale, slope;

    DEVICE scoring(const attention_layout &layout, int head)
        : scale(layout.scale * LOG2_E), slope(attention_slope(&layout, head) * LOG2_E) {}

    DEVICE float operator()(const tiling &t, float product, int query, int key, int length) const {
        return t.sees(query, key, length) ? product * scale + slope * static_cast<float>(key - query) : -INFINITY;
    }
};

/* Bends dot products so that, once scaled, they are the capped scores. Returns the factor that turns one of them back
 * into its tanh, or 0 without a cap. The short form of tanh is off by about 2^-22, which only floats would show. */
template <class T, int COLUMNS> DEVICE float cap_products(const attention_layout &layout, fragment<COLUMNS> &products) {
    if (layout.score_cap == 0)
        return 0;
    const float bound = __fdividef(layout.score_cap, layout.scale), inverse = __fdividef(1, bound);
    EACH_IN_FRAGMENT (COLUMNS) {
        float &x = products.at[part][e];
        x = bound *
            (sizeof(T) == 4 ? tanhf(x * inverse) : 1 - __fdividef(2, power_of_two(x * (2 * LOG2_E * inverse)) + 1));
    }
    return inverse;
}

/* ---- On the host ---- */

/* All but its row_bits. */
template <class Variant> tiling tiling_for(const attention_shape &shape, std::initializer_list<const void *> arrays) {
    constexpr int N = 16 / sizeof(typename Variant::T);
    const int width = static_cast<int>(shape.layout.head_width), padded = static_cast<int>(round_up(width, 16));
    const int64_t window = shape.layout.window ? shape.layout.window : INT64_MAX;
    CHECK(width <= GPU_WIDEST_HEAD);
    tiling t = {};
    t.width = width, t.padded = padded, t.pitch = padded + N;
    t.window = static_cast<int>(std::min<int64_t>(window, INT32_MAX / 2));
    t.ahead = static_cast<int>(attention_keys_ahead(&shape.layout));
    t.aligned = alignment{{width}, arrays}.allows(N);
    for (t.team = 1; Variant::TEAMS && t.team * Variant::SLICE < width;)
        t.team *= 2;
    return t;
}

/* For one head, with `rows` tokens to a block: a power of two. */
inline extents block_for_each_slot(const attention_shape &shape, tiling &t, int rows, int slice) {
    t.row_bits = __builtin_ctz(static_cast<unsigned>(rows));
    const auto slots = static_cast<unsigned>(shape.tokens / rows + shape.records);
    return {dim3(slots, 1, blocks_for(t.width, t.team * slice)), dim3(rows / WARP_ROWS * WARP, t.team)};
}

template <class Element, int COLUMNS, bool IN_TEAMS> struct variant {
    using T = Element;
    static constexpr int SLICE = COLUMNS;
    static constexpr bool TEAMS = IN_TEAMS;
};

/* Calls `body` with the variant for such heads. Floats leave too few registers for wide slices. */
template <class Body> void with_variant(const device *on, const attention_layout &layout, const Body &body) {
    with_type(on->activation_type, [&](auto chosen) {
        using T = typename decltype(chosen)::T;
        constexpr int WIDE_SLICE = sizeof(T) == 2 ? 128 : 64;
        if (layout.head_width > WIDEST_WITHOUT_TEAM)
            body(variant<T, WIDE_SLICE, true>());
        else if (layout.head_width > 64) // NOLINTNEXTLINE(bugprone-branch-clone): they are alike only for floats
            body(variant<T, WIDE_SLICE, false>());
        else
            body(variant<T, 64, false>());
    });
}

} // namespace cuda_plugin
