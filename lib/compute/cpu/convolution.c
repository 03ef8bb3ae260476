/* Convolutions on matmul's register tile, without an unfolded copy of the images.
 *
 * The result and the input's gradient are one computation: each pixel of a destination sums, over some taps, a pixel of
 * a source times that tap's matrix. The destination is cut into *regions* whose pixels have the same taps, so nothing
 * is multiplied by padding, nor by the zeros between a strided gradient's terms. A tile reads its six pixels where they
 * lie. */
#include "compute/cpu/cpu.h"
#include "compute/cpu/tile.h"
#include "compute/pointwise.h"
#include "compute/shares.h"

/* A strip of this depth stays in L1. */
enum { BLOCK_DEPTH = 576 };

/* Along one axis: places of the destination that have the same taps. */
typedef struct {
    int64_t first, count;
    uint32_t taps;  /* a bit for each, in the order in which they lie in the source */
    int64_t source; /* of the first place, through the first of its taps */
} run;

typedef struct {
    window_sweep of;
    int64_t source_side, source_step;
    int64_t side, step; /* the same of the destination */
    int run_count;
    run runs[2 * MOST_KERNEL + MOST_STRIDE];
} sweep;

/* Backward, a later tap reads an earlier pixel; so there the taps are counted from the end. */
static run run_at(const sweep *s, int64_t place) {
    const int64_t kernel = s->of.shape->kernel;
    run found = {place, .count = 1};
    for (int64_t tap = kernel - 1; tap >= 0; tap--) {
        const int64_t source = s->of.backward ? window_reader(s->of.shape, place, kernel - 1 - tap)
                                              : window_source(s->of.shape, place, tap);
        if (source >= 0)
            found.taps |= 1U << tap, found.source = source;
    }
    return found;
}

static void find_runs(sweep *s) {
    for (int64_t phase = 0; phase < s->step; phase++) {
        for (int64_t place = phase; place < s->side; place += s->step) {
            const run here = run_at(s, place);
            if (place > phase && s->runs[s->run_count - 1].taps == here.taps)
                s->runs[s->run_count - 1].count++;
            else
                s->runs[s->run_count++] = here;
        }
    }
}

/* Some channels of the source times some of the destination's: panels of [taps, depth, TILE_COLUMNS]. */
typedef struct {
    float *panels;
    int64_t first, depth, column, columns, panel_floats;
} weight_block;

INLINE void pack_typed(const sweep *s, const weight_block *b, dtype type) {
    const int64_t taps = s->of.shape->kernel * s->of.shape->kernel, filter = s->of.shape->inputs * taps;
    const int64_t depth_stride = s->of.backward ? filter : taps, column_stride = s->of.backward ? taps : filter;
    const int64_t tap_stride = (s->of.backward ? -b->depth : b->depth) * TILE_COLUMNS;
    for (int64_t column = 0; column < b->columns; column += TILE_COLUMNS) {
        float *panel = b->panels + column / TILE_COLUMNS * b->panel_floats;
        const int64_t live = MIN(TILE_COLUMNS, b->columns - column);
        if (live < TILE_COLUMNS)
            memset(panel, 0, (size_t)b->panel_floats * sizeof(float));
        for (int64_t p = 0; p < b->depth; p++) {
            const int64_t from = (b->first + p) * depth_stride + (b->column + column) * column_stride;
            float *to = panel + ((s->of.backward ? taps - 1 : 0) * b->depth + p) * TILE_COLUMNS;
            for (int64_t tap = 0; tap < taps; tap++, to += tap_stride)
                for (int64_t lane = 0; lane < live; lane++)
                    if (type == DTYPE_F32)
                        to[lane] = ((const float *)s->of.weights)[from + lane * column_stride + tap];
                    else
                        dtype_widen(type, typed_at(type, s->of.weights, from + lane * column_stride + tap), to + lane,
                                    1);
        }
    }
}

static void pack_weights(const sweep *s, const weight_block *b) {
    if (s->of.weight_type == DTYPE_F32)
        pack_typed(s, b, DTYPE_F32);
    else
        pack_typed(s, b, s->of.weight_type);
}

/* Terms that follow each other both in the source and in a panel. */
typedef struct {
    int64_t source, panel, depth;
} stretch;

typedef struct {
    const run *down, *across;
    int stretch_count;
    stretch stretches[MOST_KERNEL * MOST_KERNEL];
} region;

static void find_stretches(const sweep *s, const weight_block *b, region *r) {
    const int64_t kernel = s->of.shape->kernel;
    for (int64_t y = 0, row = 0; y < kernel; row += r->down->taps >> y++ & 1) {
        for (int64_t x = 0, column = 0; x < kernel; column += r->across->taps >> x++ & 1) {
            if (!(r->down->taps >> y & r->across->taps >> x & 1))
                continue;
            const stretch next = {(row * s->source_side + column) * s->of.depth + b->first,
                                  (y * kernel + x) * b->depth * TILE_COLUMNS, b->depth};
            stretch *last = r->stretches + MAX(r->stretch_count - 1, 0);
            if (r->stretch_count && next.source == last->source + last->depth &&
                next.panel == last->panel + last->depth * TILE_COLUMNS)
                last->depth += next.depth;
            else
                r->stretches[r->stretch_count++] = next;
        }
    }
}

/* A tile's pixels. Those past the last live one repeat it. */
typedef struct {
    const float *sources[TILE_ROWS];
    float *destinations[TILE_ROWS];
    int64_t live;
} strip;

typedef struct {
    int64_t image, y, x, left;
} pixel_cursor;

INLINE void take_strip(const sweep *s, const region *r, pixel_cursor *at, strip *out) {
    out->live = MIN(TILE_ROWS, at->left);
    for (int64_t row = 0; row < TILE_ROWS; row++) {
        const int64_t source_row = at->image * s->source_side + r->down->source + at->y * s->source_step;
        const int64_t own_row = at->image * s->side + r->down->first + at->y * s->step;
        out->sources[row] =
            s->of.source + (source_row * s->source_side + r->across->source + at->x * s->source_step) * s->of.depth;
        out->destinations[row] =
            s->of.destination + (own_row * s->side + r->across->first + at->x * s->step) * s->of.width;
        if (at->left == 0 || --at->left == 0 || ++at->x < r->across->count)
            continue;
        at->x = 0;
        if (++at->y == r->down->count)
            at->y = 0, at->image++;
    }
}

INLINE tile strip_product(const strip *pixels, const region *r, const float *panel) {
    tile t;
    EACH_TILE_ROW t.sums[row][0] = t.sums[row][1] = vec_of(0);
    for (const stretch *each = r->stretches; each < r->stretches + r->stretch_count; each++) {
        const float *weights = panel + each->panel;
#pragma GCC unroll 4
        for (int64_t p = each->source; p < each->source + each->depth; p++, weights += TILE_COLUMNS) {
            const vec left = vec_load(weights, LANES), right = vec_load(weights + LANES, LANES);
            EACH_TILE_ROW {
                const vec factor = vec_of(pixels->sources[row][p]);
                t.sums[row][0] = vec_fma(factor, left, t.sums[row][0]);
                t.sums[row][1] = vec_fma(factor, right, t.sums[row][1]);
            }
        }
    }
    return t;
}

static void store_edge(const strip *pixels, const float *sums, int64_t column, int64_t columns, bool adds) {
    for (int64_t row = 0; row < pixels->live; row++, sums += TILE_COLUMNS) {
        float *to = pixels->destinations[row] + column;
        if (adds)
            row_add(to, to, sums, columns);
        else
            memcpy(to, sums, (size_t)columns * sizeof(float));
    }
}

static void multiply_strip(const weight_block *b, const region *r, const strip *pixels, bool adds) {
    const float *panel = b->panels;
    for (int64_t column = b->column, end = column + b->columns; column < end; column += TILE_COLUMNS) {
        EACH_TILE_ROW __builtin_prefetch(pixels->destinations[row] + column);
        tile t = strip_product(pixels, r, panel);
        panel += b->panel_floats;
        if (pixels->live < TILE_ROWS || column + TILE_COLUMNS > end) {
            float sums[TILE_ROWS * TILE_COLUMNS];
            tile_store(&t, sums, TILE_COLUMNS);
            store_edge(pixels, sums, column, MIN(TILE_COLUMNS, end - column), adds);
            continue;
        }
        EACH_TILE_ROW {
            float *to = pixels->destinations[row] + column;
            vec_store(to, adds ? vec_load(to, LANES) + t.sums[row][0] : t.sums[row][0], LANES);
            vec_store(to + LANES, adds ? vec_load(to + LANES, LANES) + t.sums[row][1] : t.sums[row][1], LANES);
        }
    }
}

/* The earlier taps' pixels are in the cache from the rows above. */
static void fetch_last_tap(const weight_block *b, const region *r, const strip *pixels) {
    const stretch *last = &r->stretches[r->stretch_count - 1];
    for (int64_t at = last->depth - b->depth; at < last->depth; at += LINE_FLOATS)
        EACH_TILE_ROW __builtin_prefetch(pixels->sources[row] + last->source + at, 0, 2);
}

static void sweep_region(const sweep *s, const weight_block *b, region *r, int part, int parts) {
    const bool adds = s->of.accumulates || b->first > 0;
    const int64_t each = r->down->count * r->across->count, all = s->of.shape->images * each;
    const int64_t strips = divide_up(all, TILE_ROWS), first = part_start(strips, part, parts) * TILE_ROWS;
    pixel_cursor at = {first / each, first % each / r->across->count, first % r->across->count,
                       MIN(part_start(strips, part + 1, parts) * TILE_ROWS, all) - first};
    find_stretches(s, b, r);
    if (at.left <= 0 || (adds && !r->stretch_count))
        return;
    strip pair[2];
    take_strip(s, r, &at, &pair[0]);
    for (int turn = 0; pair[turn].live; turn ^= 1) {
        take_strip(s, r, &at, &pair[turn ^ 1]);
        if (r->stretch_count)
            fetch_last_tap(b, r, &pair[turn ^ 1]);
        multiply_strip(b, r, &pair[turn], adds);
    }
}

static void sweep_columns(const sweep *s, int64_t left, int64_t right, int part, int parts, float *workspace) {
    const int64_t taps = s->of.shape->kernel * s->of.shape->kernel,
                  depth = even_piece(s->of.depth, BLOCK_DEPTH / taps, 1);
    const int64_t columns = even_piece(right - left, B_BLOCK_FLOATS / (taps * depth), TILE_COLUMNS);
    for (int64_t column = left; column < right; column += columns) {
        for (int64_t first = 0; first < s->of.depth; first += depth) {
            weight_block b = {workspace, first, MIN(depth, s->of.depth - first), column,
                              .columns = MIN(columns, right - column)};
            b.panel_floats = taps * b.depth * TILE_COLUMNS;
            pack_weights(s, &b);
            for (int pair = 0; pair < s->run_count * s->run_count; pair++) {
                region r = {&s->runs[pair / s->run_count], .across = &s->runs[pair % s->run_count]};
                sweep_region(s, &b, &r, part, parts);
            }
        }
    }
}

/* As in matmul, each thread has a rectangle of the result and packs its own weights. */
static void run_sweep(const device *on, sweep *s) {
    const int64_t strips = divide_up(s->of.shape->images * s->side * s->side, TILE_ROWS);
    const int64_t panels = divide_up(s->of.width, TILE_COLUMNS), packing_strips = 8;
    find_runs(s);
#pragma omp parallel num_threads(threads_for(on, strips *panels * s->of.depth))
    {
        const int thread = omp_get_thread_num(),
                  down = shares_down(strips, panels, packing_strips, omp_get_num_threads());
        const int across = omp_get_num_threads() / down, i = thread / across, j = thread % across;
        const int64_t left = part_start(panels, j, across) * TILE_COLUMNS;
        const int64_t right = MIN(part_start(panels, j + 1, across) * TILE_COLUMNS, s->of.width);
        if (i < down && left < right)
            sweep_columns(s, left, right, i, down, on->workspace + (int64_t)thread * THREAD_WORKSPACE_FLOATS);
    }
}

static void sweep_windows(const device *on, const convolution *of, window_sweep job) {
    const window_shape *shape = &of->shape;
    if (NAMED(winograd_suits)(shape))
        NAMED(winograd_sweep)(on, &job, of->workspace);
    else if (job.backward)
        run_sweep(on, &(sweep){job, window_out_side(shape), 1, shape->side, .step = shape->stride});
    else
        run_sweep(on, &(sweep){job, shape->side, shape->stride, window_out_side(shape), .step = 1});
}

KERNEL(convolve) {
    const window_shape *shape = &args->of.shape;
    const matmul_args product = pointwise_forward(on, args);
    if (is_pointwise(shape))
        NAMED(matmul)(on, &product);
    else
        sweep_windows(on, &args->of,
                      (window_sweep){shape, false, false, args->x, args->weights, on->settings.precision.matrices,
                                     args->out, shape->inputs, shape->outputs});
}

KERNEL(convolve_input_grad) {
    const window_shape *shape = &args->of.shape;
    const matmul_args product = pointwise_input_grad(on, args);
    if (is_pointwise(shape))
        NAMED(matmul)(on, &product);
    else
        sweep_windows(on, &args->of,
                      (window_sweep){shape, true, args->accumulate, args->out_grad, args->weights,
                                     on->settings.precision.matrices, args->x_grad, shape->outputs, shape->inputs});
}
