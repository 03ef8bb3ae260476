/* Convolutions on matmul's register tile, without an unfolded copy of the images.
 *
 * The result and the input's gradient are one computation: each pixel of a destination sums, over some taps, a pixel of
 * a source times that tap's matrix. The destination is cut into *regions* whose pixels have the same taps, so nothing
 * is multiplied by padding, nor by the zeros between a strided gradient's terms. A tile reads its six pixels where they
 * lie. The weights' gradient is a matmul that gathers its right operand as it packs it. */
#include "compute/cpu/cpu.h"
#include "compute/cpu/tile.h"
#include "compute/pointwise.h"

/* A strip of this depth stays in L1. */
enum { BLOCK_DEPTH = 576 };

/* Along one axis: places of the destination that have the same taps. */
typedef struct {
    int64_t first, count;
    uint32_t taps;  /* a bit for each, in the order in which they lie in the source */
    int64_t source; /* of the first place, through the first of its taps */
} run;

typedef struct {
    const window_shape *shape;
    bool backward, accumulates;
    const float *source;
    const void *weights;
    dtype weight_type;
    float *destination;
    int64_t source_side, source_step, depth; /* the last is the source's channels */
    int64_t side, step, width;               /* the same of the destination */
    int run_count;
    run runs[2 * MOST_KERNEL + MOST_STRIDE];
} sweep;

/* Backward, a later tap reads an earlier pixel; so there the taps are counted from the end. */
static run run_at(const sweep *s, int64_t place) {
    const int64_t kernel = s->shape->kernel;
    run found = {place, .count = 1};
    for (int64_t tap = kernel - 1; tap >= 0; tap--) {
        const int64_t source =
            s->backward ? window_reader(s->shape, place, kernel - 1 - tap) : window_source(s->shape, place, tap);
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
    const int64_t taps = s->shape->kernel * s->shape->kernel, filter = s->shape->inputs * taps;
    const int64_t depth_stride = s->backward ? filter : taps, column_stride = s->backward ? taps : filter;
    const int64_t tap_stride = (s->backward ? -b->depth : b->depth) * TILE_COLUMNS;
    for (int64_t column = 0; column < b->columns; column += TILE_COLUMNS) {
        float *panel = b->panels + column / TILE_COLUMNS * b->panel_floats;
        const int64_t live = MIN(TILE_COLUMNS, b->columns - column);
        if (live < TILE_COLUMNS)
            memset(panel, 0, (size_t)b->panel_floats * sizeof(float));
        for (int64_t p = 0; p < b->depth; p++) {
            const int64_t from = (b->first + p) * depth_stride + (b->column + column) * column_stride;
            float *to = panel + ((s->backward ? taps - 1 : 0) * b->depth + p) * TILE_COLUMNS;
            for (int64_t tap = 0; tap < taps; tap++, to += tap_stride)
                for (int64_t lane = 0; lane < live; lane++)
                    if (type == DTYPE_F32)
                        to[lane] = ((const float *)s->weights)[from + lane * column_stride + tap];
                    else
                        dtype_widen(type, typed_at(type, s->weights, from + lane * column_stride + tap), to + lane, 1);
        }
    }
}

static void pack_weights(const sweep *s, const weight_block *b) {
    if (s->weight_type == DTYPE_F32)
        pack_typed(s, b, DTYPE_F32);
    else
        pack_typed(s, b, s->weight_type);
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
    const int64_t kernel = s->shape->kernel;
    for (int64_t y = 0, row = 0; y < kernel; row += r->down->taps >> y++ & 1) {
        for (int64_t x = 0, column = 0; x < kernel; column += r->across->taps >> x++ & 1) {
            if (!(r->down->taps >> y & r->across->taps >> x & 1))
                continue;
            const stretch next = {(row * s->source_side + column) * s->depth + b->first,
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
            s->source + (source_row * s->source_side + r->across->source + at->x * s->source_step) * s->depth;
        out->destinations[row] = s->destination + (own_row * s->side + r->across->first + at->x * s->step) * s->width;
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
    for (int64_t at = last->depth - b->depth; at < last->depth; at += 64 / sizeof(float))
        EACH_TILE_ROW __builtin_prefetch(pixels->sources[row] + last->source + at, 0, 2);
}

static void sweep_region(const sweep *s, const weight_block *b, region *r, int part, int parts) {
    const bool adds = s->accumulates || b->first > 0;
    const int64_t each = r->down->count * r->across->count, all = s->shape->images * each;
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
    const int64_t taps = s->shape->kernel * s->shape->kernel, depth = even_piece(s->depth, BLOCK_DEPTH / taps, 1);
    const int64_t columns = even_piece(right - left, B_BLOCK_FLOATS / (taps * depth), TILE_COLUMNS);
    for (int64_t column = left; column < right; column += columns) {
        for (int64_t first = 0; first < s->depth; first += depth) {
            weight_block b = {workspace, first, MIN(depth, s->depth - first), column,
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
    const int64_t strips = divide_up(s->shape->images * s->side * s->side, TILE_ROWS);
    const int64_t panels = divide_up(s->width, TILE_COLUMNS), packing_strips = 8;
    find_runs(s);
#pragma omp parallel num_threads(threads_for(on, strips *panels * s->depth))
    {
        const int thread = omp_get_thread_num(),
                  down = row_parts(strips, panels, packing_strips, omp_get_num_threads());
        const int across = omp_get_num_threads() / down, i = thread / across, j = thread % across;
        const int64_t left = part_start(panels, j, across) * TILE_COLUMNS;
        const int64_t right = MIN(part_start(panels, j + 1, across) * TILE_COLUMNS, s->width);
        if (i < down && left < right)
            sweep_columns(s, left, right, i, down, on->workspace + (int64_t)thread * THREAD_WORKSPACE_FLOATS);
    }
}

KERNEL(convolve) {
    const window_shape *shape = &args->of.shape;
    if (is_pointwise(shape)) {
        const matmul_args product = pointwise_forward(on, args);
        NAMED(matmul)(on, &product);
        return;
    }
    run_sweep(on, &(sweep){shape, false, false, args->x, args->weights, on->settings.precision, args->out, shape->side,
                           shape->stride, shape->inputs, window_out_side(shape), 1, .width = shape->outputs});
}

KERNEL(convolve_input_grad) {
    const window_shape *shape = &args->of.shape;
    if (is_pointwise(shape)) {
        const matmul_args product = pointwise_input_grad(on, args);
        NAMED(matmul)(on, &product);
        return;
    }
    run_sweep(on, &(sweep){shape, true, args->accumulate, args->out_grad, args->weights, on->settings.precision,
                           args->x_grad, window_out_side(shape), 1, shape->outputs, shape->side, shape->stride,
                           .width = shape->inputs});
}

/* One row of a window lies in one piece in the image. It is gathered in whole vectors, with whatever follows it. */
static int64_t window_row_floats(const window_shape *shape) {
    return round_up(shape->kernel * shape->inputs, LANES);
}

/* Floats [from, from + count) of an image's row, which is NULL in the padding, become the columns from `column` on. */
INLINE void gather_row(float *panels, int64_t panel_floats, int64_t column, const float *row, int64_t row_floats,
                       int64_t from, int64_t count) {
    for (const int64_t end = from + count; from < end; from += LANES, column += LANES) {
        float *to = panels + (uint64_t)column / TILE_COLUMNS * (uint64_t)panel_floats + (uint64_t)column % TILE_COLUMNS;
        const bool inside = row && from >= 0 && from + LANES <= row_floats;
        vec_store(to, inside ? vec_load(row + from, LANES) : vec_of(0), LANES);
        for (int64_t at = MAX(from, 0); !inside && row && at < MIN(from + LANES, row_floats); at++)
            to[at - from] = row[at];
    }
}

/* The matrix has a row for each output pixel, with the rows of its window. */
static void gather_windows(const void *context, float *panels, int64_t first, int64_t depth, int64_t left,
                           int64_t columns) {
    const convolve_weight_grad_args *args = context;
    const window_shape s = args->of.shape;
    const int64_t side = window_out_side(&s), length = window_row_floats(&s), row_floats = s.side * s.inputs;
    const int64_t top = left / length, right = left + round_up(columns, TILE_COLUMNS);
    int64_t image = first / (side * side), y = first / side % side, x = first % side;
    for (int64_t p = 0; p < depth; p++, panels += TILE_COLUMNS) {
        for (int64_t tap = top, column = left, end; column < right; tap++, column = end) {
            const int64_t source = window_source(&s, y, tap);
            end = MIN((tap + 1) * length, right);
            gather_row(panels, depth * TILE_COLUMNS, column - left,
                       source < 0 ? NULL : args->x + (image * s.side + source) * row_floats, row_floats,
                       (x * s.stride - s.kernel / 2) * s.inputs + column - tap * length, end - column);
        }
        if (++x == side && (x = 0, ++y == side))
            y = 0, image++;
    }
}

int64_t NAMED(convolution_workspace_floats)(const device *on, const window_shape *shape) {
    (void)on;
    return is_pointwise(shape) ? 0 : shape->outputs * shape->kernel * window_row_floats(shape);
}

KERNEL(convolve_weight_grad) {
    const window_shape *s = &args->of.shape;
    if (is_pointwise(s)) {
        const matmul_args product = pointwise_weight_grad(on, args);
        NAMED(matmul)(on, &product);
        return;
    }
    const int64_t length = window_row_floats(s), width = s->kernel * length, taps = s->kernel * s->kernel;
    const matmul_args product = {s->outputs,           width,
                                 window_out_pixels(s), .a = {args->out_grad, s->outputs, true},
                                 .factor = 1,          .out = args->of.workspace,
                                 .out_stride = width};
    NAMED(matmul_gathering)(on, &product, &(gatherer){gather_windows, args});
#pragma omp parallel for num_threads(threads_for(on, s->outputs *width))
    for (int64_t output = 0; output < s->outputs; output++) {
        for (int64_t tap = 0; tap < taps; tap++) {
            const float *sums =
                args->of.workspace + output * width + tap / s->kernel * length + tap % s->kernel * s->inputs;
            float *grad = args->weight_grad + output * s->inputs * taps + tap;
            for (int64_t input = 0; input < s->inputs; input++)
                grad[input * taps] += sums[input] * args->factor;
        }
    }
}
