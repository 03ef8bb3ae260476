/* The grouped products. A block sums one square of one expert's result all by itself, so the order is fixed. Its
 * operands pass through shared memory in tiles, several of which are on their way at a time, and rows are gathered as
 * they are copied. The tensor cores multiply 16-bit types; under fp32 plain arithmetic fills the same layout. */
#include "compute/cuda/column_sums.h"
#include "compute/cuda/decode.h"
#include "compute/cuda/ptx.h"

namespace cuda_plugin {
namespace {

constexpr int SIDE = 128, THREADS = 256, STAGES = 4;
constexpr int WARP_HEIGHT = 64, WARP_WIDTH = 32;      /* of a warp's part of the square */
constexpr int TILE_BYTES = SIDE * (64 + 16);          /* 16 bytes more in each row spread the rows over the banks */
constexpr int SHARED_BYTES = STAGES * 2 * TILE_BYTES; /* they also hold the finished square */
constexpr int SQUARE_PITCH = SIDE + 8;
static_assert(SIDE * SQUARE_PITCH * sizeof(float) <= SHARED_BYTES);

/* Turing overlaps no copy, and has room for two blocks only if each has one stage. That holds a band of the square. */
constexpr int TURING_SHARED_BYTES = 2 * TILE_BYTES, BAND = 32;
static_assert(BAND * SQUARE_PITCH * sizeof(float) <= TURING_SHARED_BYTES);

/* The terms of the sum in one tile. */
template <class T> constexpr int DEPTH = 64 / sizeof(T);

struct matrix {
    const void *data;
    const int32_t *index; /* where its rows lie; or NULL */
    int width;
    dtype type;   /* it differs from the tile's only for 4-bit weights, and for frozen 16-bit ones under fp32 */
    bool aligned; /* for wide copies */
};

struct grouped_product {
    const int32_t *offsets;
    int experts, m, n, k; /* the groups' sizes take the place of k in a weight's gradient, and else of m */
    matrix a, b;
    float factor;
    const float *bias;
    void *out;
    bool accumulate, aligned_out;
};

/* Of the side of the square that an operand spans, and of the sum. Each starts at a row or a column of the matrix. */
struct span {
    int first, count;
};

template <class T> DEVICE T element_as(const matrix &of, int64_t at) {
    if constexpr (std::is_same_v<T, float>)
        if (of.type != DTYPE_F32)
            return of.type == DTYPE_BF16 ? load<bf16, 1>(of.data, at).at[0] : load<fp16, 1>(of.data, at).at[0];
    return static_cast<const T *>(of.data)[at];
}

/* Fills 16 bytes of a tile with the `live` elements from `at` on, and then zeros. */
template <class T> DEVICE void copy_chunk(T *to, const matrix &of, int64_t at, int live) {
    constexpr int N = 16 / sizeof(T);
    if (live <= 0) {
        store<float, 4>(to, 0, {});
    } else if (dtype_is_four_bit(of.type)) {
        store<T, N>(to, 0, decode<N>(of.type, of.data, at));
    } else if (!of.aligned) {
#pragma unroll 1
        for (int i = 0; i < N; i++)
            to[i] = i < live ? element_as<T>(of, at + i) : narrow<T>(0);
    } else if (sizeof(T) == 2 || of.type == DTYPE_F32) {
        start_copy(to, static_cast<const T *>(of.data) + at);
    } else {
        store<float, 4>(to, 0, of.type == DTYPE_BF16 ? load<bf16, 4>(of.data, at) : load<fp16, 4>(of.data, at));
    }
}

/* One operand's way through shared memory. A tile keeps the matrix's own order: the sum runs along its rows, or down
 * its columns. Each thread copies two chunks of it. What lies beyond the side is left as it is, since it only reaches
 * sums that are not stored. */
template <class T, bool ALONG_ROWS> struct tiles {
    static constexpr int N = 16 / sizeof(T), COLUMNS = ALONG_ROWS ? DEPTH<T> : SIDE, PITCH = COLUMNS + N;
    static constexpr int CHUNKS = COLUMNS / N;

    span side, sum;
    int sources[2]; /* the rows of the matrix for the next tile, looked up early; or -1 */

    static DEVICE int own_row(int i) { return static_cast<int>(threadIdx.x + i * THREADS) / CHUNKS; }

    static DEVICE int own_column() { return static_cast<int>(threadIdx.x) % CHUNKS * N; }

    /* Of the element that is the p-th term for the row or column `outer` of the square. */
    static DEVICE int place(int outer, int p) { return ALONG_ROWS ? outer * PITCH + p : p * PITCH + outer; }

    DEVICE void find_sources(const matrix &of, span rows, int skipped) {
        EACH_OF (2) {
            const int row = rows.first + skipped + own_row(i);
            sources[i] = skipped + own_row(i) >= rows.count ? -1 : of.index ? of.index[row] : row;
        }
    }

    DEVICE tiles(const matrix &of, span spanned, span summed) : side(spanned), sum(summed) {
        find_sources(of, ALONG_ROWS ? side : sum, 0);
    }

    /* For p = 0, DEPTH and so on, in turn. */
    DEVICE void start_tile(const matrix &of, T *tile, int p) {
        const int column = ALONG_ROWS ? sum.first + p + own_column() : side.first + own_column();
        const int live = (ALONG_ROWS ? sum.count - p : side.count) - own_column();
        EACH_OF (2)
            if (ALONG_ROWS ? sources[i] >= 0 : live > 0)
                copy_chunk(tile + own_row(i) * PITCH + own_column(), of,
                           static_cast<int64_t>(sources[i]) * of.width + column, sources[i] < 0 ? 0 : live);
        if (!ALONG_ROWS)
            find_sources(of, sum, p + DEPTH<T>);
    }

    /* Four 8 x 8 matrices; `outer` and `p` say where the one starts that this lane addresses. */
    static DEVICE void load_fragment(uint32_t (&out)[4], const T *tile, int outer, int p) {
        load_matrices<!ALONG_ROWS>(out, tile + place(outer, p) + threadIdx.x % 8 * PITCH);
    }
};

/* A warp's sums, as the tensor cores leave them: of each 16 x 8, a lane holds two neighbours in row lane / 4, and the
 * two that lie 8 rows further down. */
struct warp_sums {
    static constexpr int DOWN = WARP_HEIGHT / 16, ACROSS = WARP_WIDTH / 8;
    float at[DOWN][ACROSS][4];

    static DEVICE int top() { return static_cast<int>(threadIdx.x / WARP) / (SIDE / WARP_WIDTH) * WARP_HEIGHT; }

    static DEVICE int left() { return static_cast<int>(threadIdx.x / WARP) % (SIDE / WARP_WIDTH) * WARP_WIDTH; }

    static DEVICE int row(int down, int e) { return top() + 16 * down + lane() / 4 + e / 2 * 8; }

    static DEVICE int column(int across, int e) { return left() + 8 * across + lane() % 4 * 2 + e % 2; }

    /* Both skip what lies below the square's first `rows` rows. */
    template <class A, class B> DEVICE void add_floats(const float *a, const float *b, int rows) {
#pragma unroll 2
        for (int p = 0; p < DEPTH<float>; p++) {
            float right[ACROSS][2];
            EACH_OF (2 * ACROSS)
                right[i / 2][i % 2] = b[B::place(column(i / 2, i % 2), p)];
#pragma unroll
            for (int down = 0; down < DOWN; down++) {
                if (top() + 16 * down >= rows)
                    continue;
                const float factors[2] = {a[A::place(row(down, 0), p)], a[A::place(row(down, 2), p)]};
                EACH_OF (4 * ACROSS)
                    at[down][i / 4][i % 4] += factors[i % 4 / 2] * right[i / 4][i % 2];
            }
        }
    }

    template <class A, class B, class T> DEVICE void add_halves(const T *a, const T *b, int rows) {
        const int odd = lane() / 8 % 2 * 8, late = lane() / 16 * 8;
#pragma unroll
        for (int p = 0; p < DEPTH<T>; p += 16) {
            uint32_t factors[4], right[ACROSS / 2][4];
            EACH_OF (ACROSS / 2)
                B::load_fragment(right[i], b, left() + 16 * i + late, p + odd);
#pragma unroll
            for (int down = 0; down < DOWN; down++) {
                if (top() + 16 * down >= rows)
                    continue;
                A::load_fragment(factors, a, top() + 16 * down + odd, p + late);
                EACH_OF (ACROSS)
                    tensor_product<T>(at[down][i], factors, right[i / 2][i % 2 * 2], right[i / 2][i % 2 * 2 + 1]);
            }
        }
    }

    /* `to` starts at the square's row `first`, and has room for ROWS. */
    template <int ROWS> DEVICE void put(float *to, int first) const {
#pragma unroll
        for (int down = 0; down < DOWN; down++) {
            if (ROWS < SIDE && (top() + 16 * down) / ROWS != first / ROWS)
                continue;
            EACH_OF (2 * ACROSS) {
                const float *pair = at[down][i / 2] + i % 2 * 2;
                store<float, 2>(to, (row(down, i % 2 * 2) - first) * SQUARE_PITCH + column(i / 2, 0),
                                {{pair[0], pair[1]}});
            }
        }
    }
};

template <class T> DEVICE T *tile_of(int step, int operand) {
    return reinterpret_cast<T *>(dynamic_shared_memory() +
                                 ((on_turing() ? 0 : step % STAGES) * 2 + operand) * TILE_BYTES);
}

template <class A, class B> DEVICE bool warp_has_work(const A &a, const B &b) {
    return warp_sums::top() < a.side.count && warp_sums::left() < b.side.count;
}

template <class T, class A, class B> DEVICE warp_sums multiply_square(const grouped_product &of, A a, B b) {
    const int steps = (a.sum.count + DEPTH<T> - 1) / DEPTH<T>, lead = on_turing() ? 0 : STAGES - 1;
    const bool has_work = warp_has_work(a, b);
    warp_sums sums = {};
#pragma unroll 1
    for (int step = -lead; step < steps; step++) {
        if (step >= 0) {
            finish_copy_groups<STAGES - 2>();
            __syncthreads(); /* this step's tiles are whole, and the last step's are free */
        }
        if (const int ahead = step + lead; ahead < steps) {
            a.start_tile(of.a, tile_of<T>(ahead, 0), ahead * DEPTH<T>);
            b.start_tile(of.b, tile_of<T>(ahead, 1), ahead * DEPTH<T>);
        }
        end_copy_group();
        if (on_turing()) /* where they were copied only now */
            __syncthreads();
        if (step < 0 || !has_work)
            continue;
        if constexpr (std::is_same_v<T, float>)
            sums.add_floats<A, B>(tile_of<T>(step, 0), tile_of<T>(step, 1), a.side.count);
        else
            sums.add_halves<A, B>(tile_of<T>(step, 0), tile_of<T>(step, 1), a.side.count);
    }
    return sums;
}

/* `first` is where the square starts in `out`, and `bias` is NULL or that of its first column. */
template <class Out, int N>
DEVICE void store_packs(const grouped_product &of, const float *square, int rows, int columns, int64_t first,
                        const float *bias) {
    const int column = static_cast<int>(threadIdx.x) % (SIDE / N) * N;
    if (column >= columns)
        return;
    const pack<N> more = bias ? load<float, N>(bias, column) : pack<N>{};
#pragma unroll 2
    for (int row = static_cast<int>(threadIdx.x) / (SIDE / N); row < rows; row += THREADS / (SIDE / N)) {
        const int64_t at = first + static_cast<int64_t>(row) * of.n + column;
        pack<N> values = of.accumulate ? load<Out, N>(of.out, at) : pack<N>{};
        const pack<N> sum = load<float, N>(square, row * SQUARE_PITCH + column);
        EACH_OF (N)
            values.at[i] += sum.at[i] * of.factor + more.at[i];
        store<Out, N>(of.out, at, values);
    }
}

/* Stores ROWS rows of the square from row `top` on, by way of shared memory. */
template <class Out, int ROWS, class A, class B>
DEVICE void store_band(const grouped_product &of, const warp_sums &sums, const A &a, const B &b, int top, int64_t first,
                       const float *bias) {
    auto *band = reinterpret_cast<float *>(dynamic_shared_memory());
    __syncthreads();
    if (warp_has_work(a, b))
        sums.put<ROWS>(band, top);
    __syncthreads();
    const int rows = ROWS < SIDE ? min(a.side.count - top, ROWS) : a.side.count;
    if (of.aligned_out)
        store_packs<Out, 4>(of, band, rows, b.side.count, first + static_cast<int64_t>(top) * of.n, bias);
    else
        store_packs<Out, 1>(of, band, rows, b.side.count, first + static_cast<int64_t>(top) * of.n, bias);
}

template <class T, class Out, class A, class B>
DEVICE void make_square(const grouped_product &of, const A &a, const B &b, int64_t first, const float *bias) {
    const warp_sums sums = multiply_square<T>(of, a, b);
    if (!on_turing())
        return store_band<Out, SIDE>(of, sums, a, b, 0, first, bias);
#pragma unroll 1
    for (int top = 0; top < a.side.count; top += BAND)
        store_band<Out, BAND>(of, sums, a, b, top, first, bias);
}

/* Expert e has the *slots* from offsets[e] / SIDE + e on: one for each square down its group and at most one more, so
 * that the grid follows from the numbers of rows and experts alone. */
DEVICE int expert_of_slot(const grouped_product &of, int slot) {
    int expert = 0;
    for (int beyond = of.experts; beyond - expert > 1;) {
        const int middle = (expert + beyond) / 2;
        if (of.offsets[middle] / SIDE + middle <= slot)
            expert = middle;
        else
            beyond = middle;
    }
    return expert;
}

template <class T, bool B_TRANSPOSED>
__global__ void __launch_bounds__(THREADS, 2) grouped_matmul_kernel(const grouped_product of) {
    const auto slot = static_cast<int>(blockIdx.y);
    const int expert = expert_of_slot(of, slot), offset = of.offsets[expert];
    const int top = offset + (slot - offset / SIDE - expert) * SIDE, left = static_cast<int>(blockIdx.x) * SIDE;
    const int rows = min(SIDE, of.offsets[expert + 1] - top), columns = min(SIDE, of.n - left);
    if (rows <= 0)
        return;
    const tiles<T, true> a(of.a, {top, rows}, {0, of.k});
    const tiles<T, B_TRANSPOSED> b(of.b, {B_TRANSPOSED ? expert * of.n + left : left, columns},
                                   {B_TRANSPOSED ? 0 : expert * of.k, of.k});
    make_square<T, T>(of, a, b, static_cast<int64_t>(top) * of.n + left,
                      of.bias ? of.bias + expert * of.n + left : nullptr);
}

template <class T> __global__ void __launch_bounds__(THREADS, 2) grouped_weight_grad_kernel(const grouped_product of) {
    const auto expert = static_cast<int>(blockIdx.z);
    const int top = static_cast<int>(blockIdx.y) * SIDE, left = static_cast<int>(blockIdx.x) * SIDE;
    const int rows = min(SIDE, of.m - top), columns = min(SIDE, of.n - left);
    const span group = {of.offsets[expert], of.offsets[expert + 1] - of.offsets[expert]};
    if (group.count == 0)
        return;
    const tiles<T, false> a(of.a, {top, rows}, group), b(of.b, {left, columns}, group);
    make_square<T, float>(of, a, b, (static_cast<int64_t>(expert) * of.m + top) * of.n + left, nullptr);
}

template <class T, int N> __global__ void grouped_bias_grad_kernel(const grouped_bias_grad_args a) {
    const int64_t expert = blockIdx.y, column = thread_in_grid() * N;
    const int end = column < a.width ? a.groups.offsets[expert + 1] : 0;
    pack<N> sum = {};
#pragma unroll 4
    for (int row = a.groups.offsets[expert] + static_cast<int>(threadIdx.y); row < end; row += BLOCK_ROWS) {
        const pack<N> term = load<T, N>(a.x.data, grouped_row(&a.groups, &a.x, row) * a.width + column);
        const float weight = a.weights ? load<T, 1>(a.weights, a.groups.row_choices[row]).at[0] : 1;
        EACH_OF (N)
            sum.at[i] += weight * term.at[i];
    }
    sum = sum_over_warps(sum);
    if (threadIdx.y == 0 && column < a.width)
        EACH_OF (N)
            a.out[expert * a.width + column + i] += sum.at[i] * a.factor;
}

/* Turns a square of 32 experts by 32 elements, through shared memory so that both sides are read or written in runs. */
template <class T, bool SEPARATES>
__global__ void turn_kernel(const expert_groups groups, int64_t count, const T *from, T *to) {
    __shared__ T square[WARP][WARP + 1];
    const int64_t first_element = static_cast<int64_t>(blockIdx.x) * WARP, first_expert = blockIdx.y * WARP;
    EACH_OF (2) {
        const bool reads = i == 0, interleaved = reads == SEPARATES;
        for (unsigned row = threadIdx.y; row < WARP; row += BLOCK_ROWS) {
            const unsigned down = interleaved ? row : threadIdx.x, across = interleaved ? threadIdx.x : row;
            const int64_t element = first_element + down, expert = first_expert + across;
            if (element >= count || expert >= groups.experts || expert_size(&groups, expert) == 0)
                continue;
            const int64_t at = interleaved ? element * groups.experts + expert : expert * count + element;
            if (reads)
                square[down][across] = from[at];
            else
                to[at] = SEPARATES ? square[down][across] : to[at] + square[down][across];
        }
        __syncthreads();
    }
}

/* ---- On the host ---- */

size_t shared_bytes(const device *on) {
    return is_turing(on) ? TURING_SHARED_BYTES : SHARED_BYTES;
}

template <class T, bool SEPARATES>
void turn(const device *on, const expert_groups &groups, int64_t count, const void *from, void *to) {
    launch(on, turn_kernel<T, SEPARATES>,
           {dim3(blocks_for(count, WARP), blocks_for(groups.experts, WARP)), dim3(WARP, BLOCK_ROWS)}, groups, count,
           static_cast<const T *>(from), static_cast<T *>(to));
}

matrix matrix_of(const device *on, const void *data, const int32_t *index, int64_t width, dtype type) {
    return {data, index, static_cast<int>(width), type,
            alignment{{width}, {data}}.allows(16 / activation_bytes(on, 1))};
}

matrix matrix_of(const device *on, const expert_groups &groups, const grouped_operand &of, int64_t width) {
    return matrix_of(on, of.data, of.by_token ? groups.row_tokens : nullptr, width, on->activation_type);
}

void note_product(device *on, kernel_path path, const grouped_product &of) {
    if (of.a.aligned && of.b.aligned)
        device_note_call(on, path);
    else
        device_note_slow_call(on, path, SLOW_BY_SETTING,
                              "the experts' rows are not multiples of 16 bytes, so they are copied element by element",
                              "keep the model's widths, each rank's part of them, and lora_r to multiples of 8");
}

} // namespace

KERNEL(grouped_matmul) {
    const expert_groups &groups = args->groups;
    const int64_t slots = expert_rows(&groups) / SIDE + groups.experts;
    CHECK(args->b_type == on->activation_type || dtype_is_four_bit(args->b_type) ||
          (dtype_is_float(args->b_type) && on->activation_type == DTYPE_F32));
    CHECK(slots <= 65535 && groups.experts * std::max(args->n, args->k) <= INT32_MAX);
    const grouped_product of = {groups.offsets,
                                static_cast<int>(groups.experts),
                                0,
                                static_cast<int>(args->n),
                                static_cast<int>(args->k),
                                matrix_of(on, groups, args->a, args->k),
                                matrix_of(on, args->b, nullptr, args->b_transposed ? args->k : args->n, args->b_type),
                                args->factor,
                                args->bias,
                                args->out,
                                args->accumulate,
                                alignment{{args->n}, {args->out, args->bias}}.allows(4)};
    with_type(on->activation_type, [&](auto chosen) {
        using T = typename decltype(chosen)::T;
        launch(on, args->b_transposed ? grouped_matmul_kernel<T, true> : grouped_matmul_kernel<T, false>,
               {dim3(blocks_for(args->n, SIDE), static_cast<unsigned>(slots)), THREADS, shared_bytes(on)}, of);
    });
    note_product(on, PATH_GROUPED_MATMUL_OWN, of);
}

KERNEL(grouped_weight_grad) {
    const expert_groups &groups = args->groups;
    const grouped_product of = {groups.offsets,
                                static_cast<int>(groups.experts),
                                static_cast<int>(args->m),
                                static_cast<int>(args->n),
                                0,
                                matrix_of(on, groups, args->a, args->m),
                                matrix_of(on, groups, args->b, args->n),
                                args->factor,
                                nullptr,
                                args->out,
                                !args->overwrites,
                                alignment{{args->n}, {args->out}}.allows(4)};
    const dim3 grid(blocks_for(args->n, SIDE), blocks_for(args->m, SIDE), static_cast<unsigned>(groups.experts));
    with_type(on->activation_type, [&](auto chosen) {
        launch(on, grouped_weight_grad_kernel<typename decltype(chosen)::T>, {grid, THREADS, shared_bytes(on)}, of);
    });
    note_product(on, PATH_GROUPED_WEIGHT_GRAD_OWN, of);
}

KERNEL(grouped_bias_grad) {
    with_access(on->activation_type, {{args->width}, {args->x.data}}, [&](auto chosen) {
        using A = decltype(chosen);
        const dim3 grid(blocks_for(args->width, WARP * A::N), static_cast<unsigned>(args->groups.experts));
        launch(on, grouped_bias_grad_kernel<typename A::T, A::N>, {grid, dim3(WARP, BLOCK_ROWS)}, *args);
    });
}

KERNEL(separate_experts) {
    (args->type == DTYPE_F32 ? turn<float, true> : turn<uint16_t, true>)(on, args->groups, args->count, args->from,
                                                                         args->to);
}

KERNEL(interleave_experts) {
    turn<float, false>(on, args->groups, args->count, args->from, args->to);
}

} // namespace cuda_plugin
