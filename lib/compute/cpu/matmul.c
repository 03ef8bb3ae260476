/* Each thread owns a rectangle of the result and packs what it needs by itself, so there is no barrier inside a
 * product. A block of B stays in L2 while strips of A pass over it; an A that is not transposed is read where it lies.
 */
#include "compute/cpu/cpu.h"
#include "compute/cpu/tile.h"

/* The product of some rows of A with one packed block of B. */
typedef struct {
    const float *panels;
    int64_t depth, columns, stride;
    float *out;
    const float *addend, *bias;
    float factor;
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
        tile t = tile_product(a, row_stride, depth_stride, b->panels + column * b->depth, b->depth);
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
        if (live < TILE_ROWS) { /* a tile reads all its rows */
            memset(spare, 0, (size_t)(TILE_ROWS * b->depth) * sizeof(float));
            for (int64_t i = 0; i < live; i++)
                memcpy(spare + i * b->depth, strip + i * stride, (size_t)b->depth * sizeof(float));
            strip = spare;
            strip_stride = b->depth;
        }
        lookahead ahead = {a + (row + live) * stride, stride, b->depth, MIN(TILE_ROWS, rows - row - live), 1};
        multiply_strip(b, strip, strip_stride, 1, row, live, &ahead);
    }
}

/* Copies a[depth, rows] into strips of [depth, TILE_ROWS]. */
static void pack_band(float *band, const float *a, int64_t stride, int64_t depth, int64_t rows) {
    for (int64_t p = 0; p < depth; p++, a += stride) {
        float padded[A_BAND_ROWS];
        const float *from = a;
        if (rows < A_BAND_ROWS)
            from = memcpy(memset(padded, 0, sizeof padded), a, (size_t)rows * sizeof(float));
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
        pack_band(band, a + first, stride, b->depth, live);
        lookahead ahead = {a + first + live, stride, A_BAND_ROWS, first + live < rows ? b->depth : 0,
                           divide_up(b->depth, band_tiles)};
        for (int64_t row = 0; row < live; row += TILE_ROWS)
            multiply_strip(b, band + row * b->depth, 1, TILE_ROWS, first + row, MIN(TILE_ROWS, live - row), &ahead);
    }
}

INLINE void pack_typed(float *panels, dtype type, const matmul_operand *b, int64_t p, int64_t column,
                       const block *part) {
    if (b->transposed)
        panels_from_columns(panels, type, typed_at(type, b->data, column * b->stride + p), b->stride, part->depth,
                            part->columns);
    else
        panels_from_rows(panels, part->depth * TILE_COLUMNS, type, typed_at(type, b->data, p * b->stride + column),
                         b->stride, part->depth, part->columns);
}

static void pack_block(float *panels, const matmul_args *args, int64_t p, int64_t column, const block *part) {
    if (args->b_type == DTYPE_F32)
        pack_typed(panels, DTYPE_F32, &args->b, p, column, part);
    else if (args->b_type == DTYPE_BF16)
        pack_typed(panels, DTYPE_BF16, &args->b, p, column, part);
    else
        pack_typed(panels, DTYPE_F16, &args->b, p, column, part);
}

static void multiply_rectangle(const matmul_args *args, const gatherer *b, int64_t top, int64_t bottom, int64_t left,
                               int64_t right, float *workspace) {
    const float *a = args->a.data, *addend = args->addend;
    const int64_t a_stride = args->a.stride, depth = even_piece(args->k, MOST_DEPTH, LANES);
    int64_t columns = even_piece(right - left, B_BLOCK_FLOATS / depth, TILE_COLUMNS);
    for (int64_t column = left; column < right; column += columns) {
        for (int64_t p = 0; p < args->k; p += depth) {
            int64_t at = top * args->out_stride + column;
            block part = {workspace,        MIN(depth, args->k - p),        MIN(columns, right - column),
                          args->out_stride, .out = (float *)args->out + at, .factor = args->factor};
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
    int64_t strips = divide_up(args->m, TILE_ROWS), panels = divide_up(args->n, TILE_COLUMNS);
#pragma omp parallel num_threads(threads_for(on, strips *panels * args->k))
    {
        int thread = omp_get_thread_num(), down = row_parts(strips, panels, packing_strips, omp_get_num_threads());
        int across = omp_get_num_threads() / down, i = thread / across, j = thread % across;
        int64_t top = part_start(strips, i, down) * TILE_ROWS, left = part_start(panels, j, across) * TILE_COLUMNS;
        int64_t bottom = MIN(part_start(strips, i + 1, down) * TILE_ROWS, args->m);
        int64_t right = MIN(part_start(panels, j + 1, across) * TILE_COLUMNS, args->n);
        if (top < bottom && left < right)
            multiply_rectangle(args, b, top, bottom, left, right,
                               on->workspace + (int64_t)thread * THREAD_WORKSPACE_FLOATS);
    }
}

KERNEL(matmul) {
    NAMED(matmul_gathering)(on, args, NULL);
}
