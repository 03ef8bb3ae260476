/* matmul for the few rows of generation, where a weight comes from main memory and serves only briefly. Every sum has
 * the terms and the order that matmul.c gives it, so a row's bits do not depend on how many rows there are.
 *
 * A thread goes through its weights once, a panel at a time, and fetches the next panel's in the order of memory. It
 * spreads those fetches over all its work: a Zen drops the ones that come faster than memory can answer. */
#include "compute/cpu/few_rows_pack.h"

enum { MOST_ROWS = 128, LINE_BYTES = 64 };
/* One tile's rows use a packed weight at once, so they take a layer in pieces that leave L1 to what is fetched. */
enum { PIECE_TERMS = 64 };

/* One layer of the sum over k, for the columns from `column` on. With pairs, it has twice `depth` terms. */
typedef struct {
    const matmul_args *args;
    const four_bit_matrix *four_bit;
    int64_t first, depth, column;
    bool pairs;
} layer;

/* Adds a layer's sums for `count` columns of some rows to the result, as multiply_strip does. */
INLINE void add_sums(const layer *of, int64_t top, int64_t rows, const float *sums, int64_t sums_stride,
                     int64_t count) {
    const matmul_args *args = of->args;
    const int64_t stride = args->out_stride, column = of->column;
    const float *addend = of->first ? args->out : args->addend, *bias = of->first ? NULL : args->bias;
    const float factor = args->factor;
    float *out = args->out;
    for (int64_t at = top * stride + column; rows > 0; rows--, at += stride, sums += sums_stride) {
        LANEWISE(count, {
            vec sum = vec_load(sums + i, n) * factor;
            if (addend)
                sum += vec_load(addend + at + i, n);
            vec_store(out + at + i, bias ? sum + vec_load(bias + column + i, n) : sum, n);
        });
    }
}

static void add_tile(const layer *of, int64_t top, int64_t rows, const float *sums) {
    if (of->column + TILE_COLUMNS <= of->args->n)
        add_sums(of, top, rows, sums, TILE_COLUMNS, TILE_COLUMNS);
    else
        add_sums(of, top, rows, sums, TILE_COLUMNS, of->args->n - of->column);
}

/* ---- A transposed b: each column's weights lie together ---- */

typedef struct {
    const char *next;
    int64_t packing_step, tile_step; /* the bytes to go on by, for each vector that is loaded and each term of a tile */
} fetcher;

static const uint16_t *bf16_weights(const layer *of) {
    return (const uint16_t *)of->args->b.data + of->column * of->args->b.stride + of->first;
}

static bool is_plain_panel(const layer *of) {
    return !of->pairs && of->column + TILE_COLUMNS <= of->args->n;
}

static void pack_bf16(float *panel, const layer *of, int64_t from, int64_t terms, fetcher *ahead) {
    const int64_t stride = of->args->b.stride, step = ahead->packing_step;
    const char *next = ahead->next;
    for (int64_t p = 0; p < terms; p += 2 * LANES) {
        for (int64_t half = 0; half < TILE_COLUMNS; half += LANES) {
            vec square[LANES];
            load_bf16_square(square, bf16_weights(of) + half * stride + from + p, stride);
#pragma GCC unroll 16
            for (int64_t i = 0; i < LANES; i++, next += step) {
                float *to = panel + (p + 2 * i) * TILE_COLUMNS + half;
                __builtin_prefetch(next);
                vec_store(to, first_bf16(square[i]), LANES);
                vec_store(to + TILE_COLUMNS, second_bf16(square[i]), LANES);
            }
        }
    }
    ahead->next = next;
}

/* Terms [from, from + terms) of the layer. Returns where they start. */
static const float *pack_panel(float *panel, const layer *of, int64_t from, int64_t terms, fetcher *ahead) {
    const matmul_args *args = of->args;
    if (is_plain_panel(of) && dtype_is_four_bit(args->b_type) && of->four_bit->rounding == DTYPE_F32)
        return pack_codes(panel, of->four_bit, of->column, of->first + from, terms);
    int64_t done = 0;
    if (is_plain_panel(of) && args->b_type == DTYPE_BF16) {
        done = terms - terms % (2 * LANES);
        pack_bf16(panel, of, from, done, ahead);
        for (int64_t p = done; p < terms; p++, ahead->next += ahead->packing_step)
            __builtin_prefetch(ahead->next);
    }
    const block rest = {.depth = terms - done, .columns = MIN(TILE_COLUMNS, args->n - of->column), .pairs = of->pairs};
    if (done < terms)
        NAMED(pack_block)(panel + done * TILE_COLUMNS, args, of->four_bit, of->first + from + done, of->column, &rest);
    return panel;
}

/* A lone row takes bf16 weights from the registers in which they are transposed. Returns how many terms it added. */
static int64_t multiply_lone_row(const layer *of, float *sums, fetcher *ahead) {
    const int64_t stride = of->args->b.stride, terms = of->depth - of->depth % (2 * LANES);
    const float *a = (const float *)of->args->a.data + of->first;
    const char *next = ahead->next;
    vec left = vec_of(0), right = left, squares[2][LANES];
    for (int64_t p = 0; p < terms; p += 2 * LANES) {
        load_bf16_square(squares[0], bf16_weights(of) + p, stride);
        load_bf16_square(squares[1], bf16_weights(of) + LANES * stride + p, stride);
#pragma GCC unroll 16
        for (int64_t i = 0; i < LANES; i++, next += 2 * sizeof(vec)) {
            const vec first = vec_of(a[p + 2 * i]), second = vec_of(a[p + 2 * i + 1]);
            /* The operand keeps the compiler from gathering the fetches in one place. */
            __asm__ volatile("prefetcht0 (%1)" : "+v"(left) : "r"(next));
            left = vec_fma(second, second_bf16(squares[0][i]), vec_fma(first, first_bf16(squares[0][i]), left));
            if (sizeof(vec) == LINE_BYTES)
                __asm__ volatile("prefetcht0 64(%1)" : "+v"(right) : "r"(next));
            right = vec_fma(second, second_bf16(squares[1][i]), vec_fma(first, first_bf16(squares[1][i]), right));
        }
    }
    vec_store(sums, left, LANES);
    vec_store(sums + LANES, right, LANES);
    ahead->next = next;
    return terms;
}

/* sums[rows, TILE_COLUMNS] += a[rows, terms] panel[terms, TILE_COLUMNS] */
typedef struct {
    float *sums;
    const float *a, *panel;
    int64_t stride, terms;
    bool starts; /* the sums, so they are not read */
} tile_job;

#define EACH_ROW _Pragma("GCC unroll 6") for (int64_t row = 0; row < rows; row++)

INLINE void multiply_tile(const tile_job *job, int64_t rows, bool pairs, fetcher *ahead) {
    const int64_t step = ahead->tile_step;
    const char *next = ahead->next;
    tile t;
    EACH_ROW {
        t.sums[row][0] = job->starts ? vec_of(0) : vec_load(job->sums + row * TILE_COLUMNS, LANES);
        t.sums[row][1] = job->starts ? vec_of(0) : vec_load(job->sums + row * TILE_COLUMNS + LANES, LANES);
    }
    const float *panel = job->panel;
#pragma GCC unroll 2
    for (int64_t p = 0; p < job->terms; p++, panel += TILE_COLUMNS, next += step) {
        const vec left = vec_load(panel, LANES), right = vec_load(panel + LANES, LANES);
        __builtin_prefetch(next);
        EACH_ROW {
            const vec factor = vec_of(job->a[row * job->stride + p]);
            t.sums[row][0] = (pairs ? vec_fma_pairs : vec_fma)(factor, left, t.sums[row][0]);
            t.sums[row][1] = (pairs ? vec_fma_pairs : vec_fma)(factor, right, t.sums[row][1]);
        }
    }
    EACH_ROW {
        vec_store(job->sums + row * TILE_COLUMNS, t.sums[row][0], LANES);
        vec_store(job->sums + row * TILE_COLUMNS + LANES, t.sums[row][1], LANES);
    }
    ahead->next = next;
}

INLINE void multiply_rows(const tile_job *job, int64_t rows, bool pairs, fetcher *ahead) {
    if (rows == 1)
        multiply_tile(job, 1, pairs, ahead);
    else if (rows == 2)
        multiply_tile(job, 2, pairs, ahead);
    else if (rows == 3)
        multiply_tile(job, 3, pairs, ahead);
    else if (rows == 4)
        multiply_tile(job, 4, pairs, ahead);
    else if (rows == 5)
        multiply_tile(job, 5, pairs, ahead);
    else
        multiply_tile(job, TILE_ROWS, pairs, ahead);
}

static void multiply_pairs(tile_job job, int64_t rows, fetcher *ahead) {
    _Alignas(LINE_BYTES) float paired[TILE_ROWS][MOST_DEPTH];
    for (int64_t row = 0; row < rows; row++)
        LANEWISE(job.terms, vec_store(paired[row] + i,
                                      vec_load_paired(DTYPE_F32, job.a + row * job.stride + i, job.terms, n), n););
    job.a = paired[0], job.stride = MOST_DEPTH;
    multiply_rows(&job, rows, true, ahead);
}

static void multiply_layer(const layer *of, float *panel, fetcher *ahead) {
    const matmul_args *args = of->args;
    const int64_t tiles = divide_up(args->m, TILE_ROWS);
    const int64_t piece = tiles == 1 && !of->pairs && dtype_is_float(args->b_type) ? PIECE_TERMS : of->depth;
    _Alignas(LINE_BYTES) float sums[TILE_ROWS * TILE_COLUMNS];
    const bool is_lone = args->m == 1 && args->b_type == DTYPE_BF16 && is_plain_panel(of);
    for (int64_t from = is_lone ? multiply_lone_row(of, sums, ahead) : 0; from < of->depth; from += piece) {
        const int64_t terms = MIN(piece, of->depth - from);
        const float *packed = pack_panel(panel, of, from, terms, ahead);
        for (int64_t left = tiles, top = 0, rows; left > 0; left--, top += rows) {
            rows = left > 1 ? (args->m - top) / left : args->m - top;
            const float *a = (const float *)args->a.data + top * args->a.stride + of->first + from;
            const tile_job job = {sums, a, packed, args->a.stride, terms, .starts = from == 0};
            if (tiles > 1 && of->first == 0)
                fetch_tile((float *)args->out + top * args->out_stride + of->column, args->out_stride);
            if (MAY_PAIR && of->pairs)
                multiply_pairs(job, rows, ahead);
            else
                multiply_rows(&job, rows, false, ahead);
            if (tiles > 1)
                add_tile(of, top, rows, sums);
        }
    }
    if (tiles == 1)
        add_tile(of, 0, args->m, sums);
}

static const char *column_start(const matmul_args *args, int64_t column) {
    const int64_t index = column * args->b.stride;
    return dtype_at(args->b_type, args->b.data, index & -dtype_block_elements(args->b_type));
}

/* Packing takes about as long as a tile of few rows, and fetches its share only where pack_bf16 does it. */
static fetcher fetcher_for(const layer *of, int64_t bytes) {
    const matmul_args *args = of->args;
    const int64_t tiles = divide_up(args->m, TILE_ROWS), terms = args->k / (1 + of->pairs);
    const bool packs_bf16 = args->b_type == DTYPE_BF16 && !of->pairs;
    const int64_t for_each_term = divide_up(bytes, terms), packing = packs_bf16 ? for_each_term / (2 * tiles) : 0;
    return (fetcher){NULL, packing, divide_up(for_each_term - packing, tiles)};
}

static void multiply_columns(layer each, int64_t end, float *panel) {
    const matmul_args *args = each.args;
    const int64_t depth = each.depth, unit = 1 + each.pairs;
    const char *own = column_start(args, each.column),
               *after = column_start(args, MIN(each.column + TILE_COLUMNS, end));
    /* Nothing has fetched the first panel. These loads wait, and so are not dropped. */
    for (const volatile char *line = own; args->b.stride == args->k && line < after; line += LINE_BYTES)
        (void)*line;
    const fetcher steps = fetcher_for(
        &each, dtype_bytes(args->b_type, round_up(TILE_COLUMNS * args->b.stride, dtype_block_elements(args->b_type))));
    for (; each.column < end; each.column += TILE_COLUMNS) {
        fetcher ahead = steps;
        ahead.next = column_start(args, each.column + (each.column + TILE_COLUMNS < end ? TILE_COLUMNS : 0));
        for (each.first = 0; each.first < args->k; each.first += depth * unit) {
            each.depth = MIN(depth, (args->k - each.first) / unit);
            multiply_layer(&each, panel, &ahead);
        }
    }
}

/* ---- Otherwise, b's rows pass over sums that stay in the cache ---- */

enum { BAND_COLUMNS = 1024, TERMS_AT_ONCE = 4 };

INLINE void add_terms(const layer *of, dtype type, int64_t p, int64_t terms, int64_t columns, float *sums) {
    const matmul_args *args = of->args;
    const void *b = typed_at(type, args->b.data, (of->first + p) * args->b.stride + of->column);
    const float *a = (const float *)args->a.data + of->first + p;
    LANEWISE(columns, {
        vec weights[TERMS_AT_ONCE];
        _Pragma("GCC unroll 4") for (int64_t term = 0; term < terms; term++) {
            __builtin_prefetch(typed_at(type, b, (term + TERMS_AT_ONCE) * args->b.stride + i));
            weights[term] = vec_load_typed(type, typed_at(type, b, term * args->b.stride + i), n);
        }
        for (int64_t row = 0; row < args->m; row++) {
            vec sum = vec_load(sums + row * BAND_COLUMNS + i, LANES);
            _Pragma("GCC unroll 4") for (int64_t term = 0; term < terms; term++) sum =
                vec_fma(vec_of(a[row * args->a.stride + term]), weights[term], sum);
            vec_store(sums + row * BAND_COLUMNS + i, sum, LANES);
        }
    });
}

INLINE void sum_band(const layer *of, dtype type, int64_t columns, float *sums) {
    for (int64_t p = 0; p < of->depth; p += TERMS_AT_ONCE)
        add_terms(of, type, p, TERMS_AT_ONCE, columns, sums);
}

static void multiply_bands(layer each, int64_t end, float *sums) {
    const matmul_args *args = each.args;
    const int64_t depth = each.depth, band = even_piece(end - each.column, BAND_COLUMNS, TILE_COLUMNS);
    for (; each.column < end; each.column += band) {
        const int64_t columns = MIN(band, end - each.column);
        for (each.first = 0; each.first < args->k; each.first += depth) {
            each.depth = MIN(depth, args->k - each.first);
            memset(sums, 0, (size_t)args->m * BAND_COLUMNS * sizeof *sums);
            if (args->b_type == DTYPE_F32)
                sum_band(&each, DTYPE_F32, columns, sums);
            else if (args->b_type == DTYPE_BF16)
                sum_band(&each, DTYPE_BF16, columns, sums);
            else
                sum_band(&each, DTYPE_F16, columns, sums);
            add_sums(&each, 0, args->m, sums, BAND_COLUMNS, columns);
        }
    }
}

static bool suits(const matmul_args *args, bool pairs) {
    if (args->a.transposed || args->m == 0)
        return false;
    if (args->b.transposed)
        return args->m <= MOST_ROWS && args->k % (1 + pairs) == 0;
    return args->m <= TILE_ROWS && !pairs && dtype_is_float(args->b_type) && args->k % TERMS_AT_ONCE == 0;
}

bool NAMED(matmul_few_rows)(device *on, const matmul_args *args, const four_bit_matrix *four_bit, int64_t depth,
                            bool pairs) {
    const int64_t panels = divide_up(args->n, TILE_COLUMNS);
    const int threads = threads_for(on, args->m * args->n * args->k / 4);
    /* The threads divide the columns alone. */
    if (!suits(args, pairs) || (panels < 4 * threads && args->m > 4 * TILE_ROWS))
        return false;
#pragma omp parallel for num_threads(threads)
    for (int own = 0; own < threads; own++) {
        const layer first = {args, four_bit, 0, depth, part_start(panels, own, threads) * TILE_COLUMNS, pairs};
        const int64_t end = MIN(part_start(panels, own + 1, threads) * TILE_COLUMNS, args->n);
        if (first.column < end)
            (args->b.transposed ? multiply_columns : multiply_bands)(
                first, end, on->workspace + (int64_t)omp_get_thread_num() * THREAD_WORKSPACE_FLOATS);
    }
    return true;
}
