/* Each thread owns a rectangle of the result and packs what it needs by itself, so there is no barrier inside a
 * product. A block of B stays in L2 while strips of A pass over it; an A that is not transposed is read where it lies.
 * In bf16, where the processor has the instruction, both operands are packed as pairs, which halves the depth. */
#include "compute/cpu/cpu.h"
#include "compute/cpu/tile.h"

/* The product of some rows of A with one packed block of B. */
typedef struct {
    const float *panels;
    int64_t depth, columns, stride;
    float *out;
    const float *addend, *bias;
    float factor;
    bool pairs; /* `depth` counts these */
} block;

static void store_edge(const block *b, const float *sums, int64_t first_row, int64_t rows, int64_t first_column) {
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = first_column; column < MIN(first_column + TILE_COLUMNS, b->columns); column++) {
            int64_t at = (first_row + row) * b->stride + column;
            float sum = sums[row * TILE_COLUMNS + column - first_column];
            sum = b->addend ? sum + b->addend[at] : sum;
            b->out[at] = b->bias ? sum + b->bias[column] : sum;
        }
    }
}

/* The part of A that comes next, fetched into L2 a few rows with each tile. */
typedef struct {
    const float *next;
    int64_t stride, width, rows_left, rows_per_tile;
} lookahead;

INLINE void fetch_ahead(lookahead *ahead) {
    const int64_t line = 64 / sizeof(float);
    for (int64_t i = 0; i < ahead->rows_per_tile && ahead->rows_left > 0; i++, ahead->rows_left--) {
        for (int64_t at = 0; at < ahead->width + line - 1; at += line)
            __builtin_prefetch(ahead->next + at, 0, 2);
        ahead->next += ahead->stride;
    }
}

INLINE void multiply_strip(const block *b, const float *a, int64_t row_stride, int64_t depth_stride, int64_t first_row,
                           int64_t rows, lookahead *ahead) {
    for (int64_t column = 0; column < b->columns; column += TILE_COLUMNS) {
        int64_t at = first_row * b->stride + column;
        EACH_TILE_ROW {
            __builtin_prefetch(b->out + at + row * b->stride + TILE_COLUMNS - 1);
            if (b->addend && b->addend != b->out)
                __builtin_prefetch(b->addend + at + row * b->stride + TILE_COLUMNS - 1);
        }
        fetch_ahead(ahead);
        const float *panel = b->panels + column * b->depth;
        tile t = MAY_PAIR && b->pairs ? tile_product_of(true, a, row_stride, depth_stride, panel, b->depth)
                                      : tile_product(a, row_stride, depth_stride, panel, b->depth);
        if (b->factor != 1)
            tile_scale(&t, b->factor);
        if (rows < TILE_ROWS || column + TILE_COLUMNS > b->columns) {
            float sums[TILE_ROWS * TILE_COLUMNS];
            tile_store(&t, sums, TILE_COLUMNS);
            store_edge(b, sums, first_row, rows, column);
            continue;
        }
        if (b->addend)
            tile_add(&t, b->addend + at, b->stride);
        if (b->bias)
            tile_add(&t, b->bias + column, 0);
        tile_store(&t, b->out + at, b->stride);
    }
}

static void multiply_rows(const block *b, const float *a, int64_t stride, int64_t rows, float *spare) {
    for (int64_t row = 0; row < rows; row += TILE_ROWS) {
        const float *strip = a + row * stride;
        int64_t strip_stride = stride, live = MIN(TILE_ROWS, rows - row);
        const int64_t partner = b->pairs ? b->depth : 0;
        if (live < TILE_ROWS || b->pairs) { /* a tile reads all its rows */
            memset(spare + live * b->depth, 0, (size_t)((TILE_ROWS - live) * b->depth) * sizeof(float));
            for (int64_t r = 0; r < live; r++)
                LANEWISE(b->depth, vec_store(spare + r * b->depth + i,
                                             vec_load_paired(DTYPE_F32, strip + r * stride + i, partner, n), n););
            strip = spare;
            strip_stride = b->depth;
        }
        lookahead ahead = {a + (row + live) * stride, stride, b->depth + partner, MIN(TILE_ROWS, rows - row - live), 1};
        multiply_strip(b, strip, strip_stride, 1, row, live, &ahead);
    }
}

/* Copies a[depth, rows] into strips of [depth, TILE_ROWS]. */
static void pack_band(float *band, const float *a, int64_t stride, int64_t depth, int64_t rows, bool pairs) {
    for (int64_t p = 0; p < depth; p++, a += stride) {
        float padded[A_BAND_ROWS];
        const float *from = a;
        if (rows < A_BAND_ROWS || pairs) {
            from = memset(padded, 0, sizeof padded);
            LANEWISE(rows, vec_store(padded + i, vec_load_paired(DTYPE_F32, a + i, pairs ? depth * stride : 0, n), n););
        }
#pragma GCC unroll 8
        for (int64_t row = 0; row < A_BAND_ROWS; row += TILE_ROWS)
            memcpy(band + row * depth + p * TILE_ROWS, from + row, TILE_ROWS * sizeof(float));
    }
}

/* a is [depth, rows], and is copied band by band: its long strides would map a strip onto a few cache sets. */
static void multiply_columns(const block *b, const float *a, int64_t stride, int64_t rows, float *band) {
    int64_t band_tiles = A_BAND_ROWS / TILE_ROWS * divide_up(b->columns, TILE_COLUMNS);
    for (int64_t first = 0; first < rows; first += A_BAND_ROWS) {
        int64_t live = MIN(A_BAND_ROWS, rows - first);
        pack_band(band, a + first, stride, b->depth, live, b->pairs);
        const int64_t depth = b->depth * (1 + b->pairs);
        lookahead ahead = {a + first + live, stride, A_BAND_ROWS, first + live < rows ? depth : 0,
                           divide_up(depth, band_tiles)};
        for (int64_t row = 0; row < live; row += TILE_ROWS)
            multiply_strip(b, band + row * b->depth, 1, TILE_ROWS, first + row, MIN(TILE_ROWS, live - row), &ahead);
    }
}

INLINE void pack_typed(float *panels, dtype type, bool pairs, const matmul_operand *b, int64_t p, int64_t column,
                       const block *part) {
    const unpacked from = {typed_at(type, b->data, b->transposed ? column * b->stride + p : p * b->stride + column),
                           b->stride, type, pairs};
    if (b->transposed)
        panels_from_columns(panels, from, part->depth, part->columns);
    else
        panels_from_rows(panels, part->depth * TILE_COLUMNS, from, part->depth, part->columns);
}

static void pack_block(float *panels, const matmul_args *args, int64_t p, int64_t column, const block *part) {
    if (MAY_PAIR && part->pairs && args->b_type == DTYPE_F32)
        pack_typed(panels, DTYPE_F32, true, &args->b, p, column, part);
    else if (MAY_PAIR && part->pairs)
        pack_typed(panels, DTYPE_BF16, true, &args->b, p, column, part);
    else if (args->b_type == DTYPE_F32)
        pack_typed(panels, DTYPE_F32, false, &args->b, p, column, part);
    else if (args->b_type == DTYPE_BF16)
        pack_typed(panels, DTYPE_BF16, false, &args->b, p, column, part);
    else
        pack_typed(panels, DTYPE_F16, false, &args->b, p, column, part);
}

static void multiply_rectangle(const matmul_args *args, const gatherer *b, bool pairs, int64_t top, int64_t bottom,
                               int64_t left, int64_t right, float *workspace) {
    const float *a = args->a.data, *addend = args->addend;
    const int64_t a_stride = args->a.stride, depth = even_piece(args->k / (1 + pairs), MOST_DEPTH, LANES);
    int64_t columns = even_piece(right - left, B_BLOCK_FLOATS / depth, TILE_COLUMNS);
    for (int64_t column = left; column < right; column += columns) {
        for (int64_t p = 0, unit, units; p < args->k; p += units * unit) {
            unit = pairs && p + 1 < args->k ? 2 : 1; /* an odd last term has no partner */
            units = MIN(depth, (args->k - p) / unit);
            int64_t at = top * args->out_stride + column;
            block part = {workspace,
                          units,
                          MIN(columns, right - column),
                          args->out_stride,
                          .out = (float *)args->out + at,
                          .factor = args->factor,
                          .pairs = unit == 2};
            part.addend = p ? part.out : addend ? addend + at : NULL;
            part.bias = !p && args->bias ? args->bias + column : NULL;
            if (b)
                b->pack(b->context, workspace, p, part.depth, column, part.columns);
            else
                pack_block(workspace, args, p, column, &part);
            if (args->a.transposed)
                multiply_columns(&part, a + p * a_stride + top, a_stride, bottom - top, workspace + B_BLOCK_FLOATS);
            else
                multiply_rows(&part, a + top * a_stride + p, a_stride, bottom - top, workspace + B_BLOCK_FLOATS);
        }
    }
}

void NAMED(matmul_gathering)(device *on, const matmul_args *args, const gatherer *b) {
    const int64_t packing_strips = 4;
    const bool pairs =
        MAY_PAIR && __builtin_cpu_supports("avx512bf16") && on->settings.precision == DTYPE_BF16 && !b && args->k > 1;
    int64_t strips = divide_up(args->m, TILE_ROWS), panels = divide_up(args->n, TILE_COLUMNS);
#pragma omp parallel num_threads(threads_for(on, strips *panels * args->k))
    {
        int thread = omp_get_thread_num(), down = row_parts(strips, panels, packing_strips, omp_get_num_threads());
        int across = omp_get_num_threads() / down, i = thread / across, j = thread % across;
        int64_t top = part_start(strips, i, down) * TILE_ROWS, left = part_start(panels, j, across) * TILE_COLUMNS;
        int64_t bottom = MIN(part_start(strips, i + 1, down) * TILE_ROWS, args->m);
        int64_t right = MIN(part_start(panels, j + 1, across) * TILE_COLUMNS, args->n);
        if (top < bottom && left < right)
            multiply_rectangle(args, b, pairs, top, bottom, left, right,
                               on->workspace + (int64_t)thread * THREAD_WORKSPACE_FLOATS);
    }
}

KERNEL(matmul) {
    NAMED(matmul_gathering)(on, args, NULL);
}
