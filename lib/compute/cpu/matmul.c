/* Each thread packs what its share of the result needs by itself, so there is no barrier inside a product. A block of B
 * stays in L2 while bands of A pass over it; an A that is not transposed is read where it lies. In bf16, where the
 * processor has the instruction, both operands are packed as pairs, which halves the depth. */
#include "compute/cpu/strip.h"
#include "compute/shares.h"

/* `following` rows come after these, and are likely to be asked for next. */
static void multiply_rows(const block *b, const float *a, int64_t stride, int64_t rows, int64_t following,
                          float *spare) {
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
        lookahead ahead = {a + (row + live) * stride, stride, b->depth + partner,
                           MIN(TILE_ROWS, rows + following - row - live), 1};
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

/* As multiply_rows, with a as [depth, rows]. It is copied: its long strides would map a strip onto a few cache sets. */
static void multiply_columns(const block *b, const float *a, int64_t stride, int64_t rows, int64_t following,
                             float *band) {
    const int64_t tiles = A_BAND_ROWS / TILE_ROWS * divide_up(b->columns, TILE_COLUMNS),
                  depth = b->depth * (1 + b->pairs);
    pack_band(band, a, stride, b->depth, rows, b->pairs);
    lookahead ahead = {a + rows, stride, A_BAND_ROWS, following ? depth : 0, divide_up(depth, tiles)};
    for (int64_t row = 0; row < rows; row += TILE_ROWS)
        multiply_strip(b, band + row * b->depth, 1, TILE_ROWS, row, MIN(TILE_ROWS, rows - row), &ahead);
}

void NAMED(pack_block)(float *panels, const matmul_args *args, const four_bit_matrix *four_bit, int64_t p,
                       int64_t column, const block *part) {
    if (dtype_is_four_bit(args->b_type))
        NAMED(pack_four_bit)(panels, four_bit, p, column, part);
    else if (MAY_PAIR && part->pairs && args->b_type == DTYPE_F32)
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

/* The sum over k is cut into layers of `depth` terms, or pairs of them. An odd last term has no partner, and is a layer
 * of its own. */
typedef struct {
    const matmul_args *args;
    const gatherer *b;
    int64_t unit, depth;      /* the terms in a unit, and the units in a layer */
    four_bit_matrix four_bit; /* b, if it has such a type */
} plan;

static void multiply_band(const plan *of, const share_cells *cells, bool is_packed, float *workspace) {
    const matmul_args *args = of->args;
    const int64_t paired = args->k / of->unit * of->unit, p = MIN(cells->layer * of->depth * of->unit, paired);
    const int64_t top = cells->top * TILE_ROWS, bottom = MIN(cells->bottom * TILE_ROWS, args->m);
    const int64_t left = cells->left * TILE_COLUMNS, at = top * args->out_stride + left;
    const float *a = args->a.data, *addend = args->addend;
    block part = {workspace,
                  p < paired ? MIN(of->depth, (paired - p) / of->unit) : 1,
                  MIN(cells->right * TILE_COLUMNS, args->n) - left,
                  args->out_stride,
                  .out = (float *)args->out + at,
                  .factor = args->factor,
                  .pairs = of->unit == 2 && p < paired};
    part.addend = p ? part.out : addend ? addend + at : NULL;
    part.bias = !p && args->bias ? args->bias + left : NULL;
    if (!is_packed && of->b)
        of->b->pack(of->b->context, workspace, p, part.depth, left, part.columns);
    else if (!is_packed)
        NAMED(pack_block)(workspace, args, &of->four_bit, p, left, &part);
    float *spare = workspace + B_BLOCK_FLOATS;
    if (args->a.transposed)
        multiply_columns(&part, a + p * args->a.stride + top, args->a.stride, bottom - top, args->m - bottom, spare);
    else
        multiply_rows(&part, a + top * args->a.stride + p, args->a.stride, bottom - top, args->m - bottom, spare);
}

static void multiply_share(const plan *of, const shares *all, int own, float *workspace) {
    for (share_cells band, last = {0}; shares_next(all, own, &band); last = band)
        multiply_band(of, &band, share_same_block(&band, &last), workspace);
}

void NAMED(matmul_gathering)(device *on, const matmul_args *args, const gatherer *b) {
    CHECK(dtype_is_float(args->b_type) || (dtype_is_four_bit(args->b_type) && args->b.stride % FOUR_BIT_RUN == 0));
    const bool pairs = MAY_PAIR && __builtin_cpu_supports("avx512bf16") &&
                       on->settings.precision.activations == DTYPE_BF16 && !b && args->k > 1;
    const int64_t unit = 1 + pairs;
    const plan whole = {
        args,
        b,
        unit,
        even_piece(args->k / unit, MOST_DEPTH, LANES),
        {args->b_type, on->settings.precision.matrices, args->b.data, 0, args->b.stride, args->b.transposed}};
    if (!b && NAMED(matmul_few_rows)(on, args, &whole.four_bit, whole.depth, pairs))
        return;
    const share_grid grid = {.strips = divide_up(args->m, TILE_ROWS),
                             .panels = divide_up(args->n, TILE_COLUMNS),
                             .layers = divide_up(args->k / unit, whole.depth) + args->k % unit,
                             .block_panels = B_BLOCK_FLOATS / whole.depth / TILE_COLUMNS,
                             .band_strips = A_BAND_ROWS / TILE_ROWS,
                             .packing_strips = 4};
    const int threads = threads_for(on, grid.strips * grid.panels * args->k);
    share each[threads];
    const shares all = {grid, threads, each};
    shares_start(&all);
#pragma omp parallel for num_threads(threads)
    for (int own = 0; own < threads; own++)
        multiply_share(&whole, &all, own, on->workspace + (int64_t)omp_get_thread_num() * THREAD_WORKSPACE_FLOATS);
    shares_end(&all);
}

KERNEL(matmul) {
    NAMED(matmul_gathering)(on, args, NULL);
}
