/* What attention's forward and backward kernels share.
 *
 * A block owns some tokens of one record, 16 for each warp, and the other side passes through shared memory in tiles.
 * A warp's products lie in registers as the tensor cores leave them: of each 8 columns, a lane holds two neighbours in
 * row lane / 4, and the two that lie 8 rows further down. Under fp32 plain arithmetic fills the same layout.
 * A head wider than SLICE is cut along its outputs, and each block works the scores out again. */
#pragma once

#include "compute/cuda/ptx.h"

namespace cuda_plugin {

constexpr int WARP_ROWS = 16;
constexpr float LOG2_E = 1.4426950408889634F, LN_2 = 0.6931471805599453F;

template <int COLUMNS> struct fragment { float at[COLUMNS / 8][4]; };

#define EACH_IN_FRAGMENT(COLUMNS) \
    _Pragma("unroll") for (int part = 0; part < (COLUMNS) / 8; part++) _Pragma("unroll") for (int e = 0; e < 4; e++)

DEVICE int lane() {
    return static_cast<int>(threadIdx.x % WARP);
}

DEVICE int warp_first_row() {
    return static_cast<int>(threadIdx.x / WARP) * WARP_ROWS;
}

DEVICE int block_rows() {
    return static_cast<int>(blockDim.x / WARP) * WARP_ROWS;
}

/* Where element e of a fragment's part lies among the warp's rows and the columns. */
DEVICE int fragment_row(int e) {
    return lane() / 4 + e / 2 * 8;
}

DEVICE int fragment_column(int part, int e) {
    return part * 8 + lane() % 4 * 2 + e % 2;
}

struct tiling {
    int width, padded; /* of a head; padded with zeros to a multiple of 16 */
    int pitch;         /* 16 bytes more, which spreads a tile's rows over the banks */
    int row_bits;      /* a block owns 1 << row_bits tokens */
    int window;
    bool aligned; /* for 16-byte copies */

    /* Positions count from the record's start. */
    DEVICE bool sees(int query, int key) const { return key <= query && query - key < window; }

    /* Whether a tile lies clear of the diagonal and of the window's edge, and so needs no mask. */
    DEVICE bool sees_all(int query, int queries, int key, int keys) const {
        return key + keys - 1 <= query && query + queries - 1 - key < window;
    }
};

template <int SLICE> DEVICE int slice_start() {
    return static_cast<int>(blockIdx.z) * SLICE;
}

/* Starts to copy rows [first, first + count) of a record, with zeros from `length` on. */
template <class T>
DEVICE void load_tile(const tiling &t, T *tile, const T *record, int64_t stride, int first, int count, int length) {
    constexpr int N = 16 / sizeof(T), LANES = 8;
    for (int row = static_cast<int>(threadIdx.x / LANES); row < count; row += static_cast<int>(blockDim.x / LANES)) {
        const int live = first + row < length ? t.width : 0;
        for (int column = static_cast<int>(threadIdx.x % LANES) * N; column < t.padded; column += LANES * N) {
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

DEVICE void await_tiles() {
    finish_copies();
    __syncthreads();
}

/* The warp's 16 rows of `own`, each times every row of `other`. */
template <int COLUMNS, class T> DEVICE fragment<COLUMNS> dot_products(const tiling &t, const T *own, const T *other) {
    fragment<COLUMNS> sums = {};
    own += warp_first_row() * t.pitch;
    if constexpr (std::is_same_v<T, float>) {
        for (int p = 0; p < t.padded; p += 4) {
            const pack<4> rows[2] = {load<float, 4>(own, fragment_row(0) * t.pitch + p),
                                     load<float, 4>(own, fragment_row(2) * t.pitch + p)};
            EACH_IN_FRAGMENT (COLUMNS) {
                const pack<4> column = load<float, 4>(other, fragment_column(part, e) * t.pitch + p);
                EACH_OF (4)
                    sums.at[part][e] += rows[e / 2].at[i] * column.at[i];
            }
        }
    } else {
        own += lane() % 16 * t.pitch + lane() / 16 * 8;
        other += (lane() % 8 + lane() / 16 * 8) * t.pitch + lane() / 8 % 2 * 8;
#pragma unroll 2
        for (int p = 0; p < t.padded; p += 16) {
            uint32_t a[4], b[4];
            load_matrices<false>(a, own + p);
            EACH_OF (COLUMNS / 16) {
                load_matrices<false>(b, other + 16 * i * t.pitch + p);
                tensor_product<T>(sums.at[2 * i], a, b[0], b[1]);
                tensor_product<T>(sums.at[2 * i + 1], a, b[2], b[3]);
            }
        }
    }
    return sums;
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

/* sums += weights[16, ROWS] times this block's slice of tile[ROWS, head]. */
template <int SLICE, int ROWS, class T>
DEVICE void mix_rows(const tiling &t, fragment<SLICE> &sums, const fragment<ROWS> &weights, const T *tile) {
    const int left = slice_start<SLICE>(), live = t.padded - left;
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

template <class T> DEVICE void store_pair(T *to, float low, float high) {
    if constexpr (std::is_same_v<T, float>)
        store<float, 2>(to, 0, {{low, high}});
    else
        *reinterpret_cast<uint32_t *>(to) = narrow_pair<T>(low, high);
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
        first = static_cast<int>(a.shape.past) + (slot - (offset >> t.row_bits) - record) * block_rows();
        warp_first = first + warp_first_row();
    }

    DEVICE int end() const { return min(first + block_rows(), length); }
};

/* A head's part of the scores, in powers of two. */
struct scoring {
    float scale, slope;

    DEVICE scoring(const attention_layout &layout, int head)
        : scale(layout.scale * LOG2_E), slope(attention_slope(&layout, head) * LOG2_E) {}

    DEVICE float operator()(const tiling &t, float product, int query, int key) const {
        return t.sees(query, key) ? product * scale + slope * static_cast<float>(key - query) : -INFINITY;
    }
};

/* Caps a dot product so that, once scaled, it is the capped score. */
template <class T> struct capping {
    float bound, inverse;

    DEVICE explicit capping(const attention_layout &layout) {
        bound = __fdividef(layout.score_cap, layout.scale);
        inverse = __fdividef(layout.scale, layout.score_cap);
    }

    /* The tanh. The short form is off by 2^-22 or so, which a cap of 50 makes too much only for floats. */
    DEVICE float bend(float product) const {
        if constexpr (std::is_same_v<T, float>)
            return tanhf(product * inverse);
        else
            return 1 - __fdividef(2, power_of_two(product * (inverse * 2 * LOG2_E)) + 1);
    }
};

/* ---- On the host ---- */

/* All but its row_bits. */
template <class T> tiling tiling_for(const attention_shape &shape, std::initializer_list<const void *> arrays) {
    constexpr int N = 16 / sizeof(T);
    const int width = static_cast<int>(shape.layout.head_width), padded = static_cast<int>(round_up(width, 16));
    const int64_t window = shape.layout.window ? shape.layout.window : INT64_MAX;
    return {width,
            padded,
            padded + N,
            0,
            static_cast<int>(std::min<int64_t>(window, INT32_MAX / 2)),
            alignment{{width}, arrays}.allows(N)};
}

/* For one head, with `rows` tokens to a block: a power of two. */
inline extents block_for_each_slot(const attention_shape &shape, tiling &t, int rows, int slice) {
    t.row_bits = __builtin_ctz(static_cast<unsigned>(rows));
    const auto slots = static_cast<unsigned>((shape.tokens - shape.past) / rows + shape.records);
    return {dim3(slots, 1, blocks_for(t.width, slice)), static_cast<unsigned>(rows / WARP_ROWS * WARP)};
}

/* Calls `body` with the element type and, as its N, the slice. Floats leave too few registers for wide slices. */
template <class Body> void with_slice(const device *on, const attention_layout &layout, const Body &body) {
    with_type(on->activation_type, [&](auto chosen) {
        using T = typename decltype(chosen)::T;
        if constexpr (sizeof(T) == 2)
            if (layout.head_width > 64)
                return body(access<T, 128>());
        body(access<T, 64>());
    });
}

} // namespace cuda_plugin
