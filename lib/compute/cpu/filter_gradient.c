/* The gradient of a convolution's weights: a matmul over the pixels, which gathers the windows as it packs them. Where
 * the weights are few and the pixels many, threads share out *parts* of the pixels, so that each is read once. */
#include "compute/cpu/cpu.h"
#include "compute/cpu/tile.h"
#include "compute/pointwise.h"

enum { MOST_PARTS = 16, LEAST_PART_PIXELS = 512, ALL_PARTS_FLOATS = 1 << 20 };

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

typedef struct {
    const convolve_weight_grad_args *args;
    int64_t first;
} pixel_range;

/* The matrix has a row for each output pixel, with the rows of its window. */
static void gather_windows(const void *context, float *panels, int64_t first, int64_t depth, int64_t left,
                           int64_t columns) {
    const pixel_range *range = context;
    const convolve_weight_grad_args *args = range->args;
    first += range->first;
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

static int64_t sum_width(const window_shape *shape) {
    return shape->kernel * window_row_floats(shape);
}

/* A power of two that does not depend on the threads. */
static int64_t part_count(const window_shape *shape) {
    const int64_t most =
        MIN(window_out_pixels(shape) / LEAST_PART_PIXELS, ALL_PARTS_FLOATS / (shape->outputs * sum_width(shape)));
    int64_t parts = MOST_PARTS;
    while (parts > MAX(most, 1))
        parts /= 2;
    return parts < 4 ? 1 : parts;
}

static bool needs_no_sums(const window_shape *shape) {
    return is_pointwise(shape) && part_count(shape) == 1;
}

/* Fewer images never have more parts. */
int64_t NAMED(convolution_workspace_floats)(const device *on, const window_shape *shape) {
    const int64_t of_sums = needs_no_sums(shape) ? 0 : part_count(shape) * shape->outputs * sum_width(shape);
    const int64_t of_winograd = NAMED(winograd_suits)(shape) ? NAMED(winograd_workspace_floats)(on, shape) : 0;
    return MAX(of_sums, of_winograd);
}

static void sum_part(device *on, const convolve_weight_grad_args *args, int64_t part, int64_t parts) {
    const window_shape *s = &args->of.shape;
    const int64_t width = sum_width(s), first = part_start(window_out_pixels(s), part, parts);
    const bool in_place = is_pointwise(s) && width == s->inputs;
    const matmul_args product = {.m = s->outputs,
                                 .n = width,
                                 .k = part_start(window_out_pixels(s), part + 1, parts) - first,
                                 .a = {args->out_grad + first * s->outputs, s->outputs, true},
                                 .b = {in_place ? args->x + first * width : NULL, width, false},
                                 .b_type = DTYPE_F32,
                                 .factor = 1,
                                 .out = args->of.workspace + part * s->outputs * width,
                                 .out_stride = width};
    NAMED(matmul_gathering)(on, &product, in_place ? NULL : &(gatherer){gather_windows, &(pixel_range){args, first}});
}

/* Each by one thread, unless there are more threads than parts. The bits are the same either way. */
static void sum_parts(device *on, const convolve_weight_grad_args *args, int64_t parts) {
    if (parts < on->settings.threads) {
        for (int64_t part = 0; part < parts; part++)
            sum_part(on, args, part, parts);
        return;
    }
#pragma omp parallel for schedule(dynamic) num_threads(on->settings.threads)
    for (int64_t part = 0; part < parts; part++) {
        device alone = *on;
        alone.settings.threads = 1;
        alone.workspace += (int64_t)omp_get_thread_num() * THREAD_WORKSPACE_FLOATS;
        sum_part(&alone, args, part, parts);
    }
}

static void add_parts(const convolve_weight_grad_args *args, int64_t parts, int64_t output) {
    const window_shape *s = &args->of.shape;
    const int64_t width = sum_width(s), taps = s->kernel * s->kernel;
    float *row = args->of.workspace + output * width;
    for (int64_t part = 1; part < parts; part++)
        row_add(row, row, row + part * s->outputs * width, width);
    for (int64_t tap = 0; tap < taps; tap++) {
        const float *sums = row + tap / s->kernel * window_row_floats(s) + tap % s->kernel * s->inputs;
        float *grad = args->weight_grad + output * s->inputs * taps + tap;
        if (taps == 1)
            row_add_scaled(grad, sums, args->factor, s->inputs);
        for (int64_t input = 0; taps > 1 && input < s->inputs; input++)
            grad[input * taps] += sums[input] * args->factor;
    }
}

KERNEL(convolve_weight_grad) {
    const window_shape *s = &args->of.shape;
    if (NAMED(winograd_suits)(s)) {
        NAMED(winograd_weight_grad)(on, args);
        return;
    }
    if (needs_no_sums(s)) {
        const matmul_args product = pointwise_weight_grad(on, args);
        NAMED(matmul)(on, &product);
        return;
    }
    const int64_t parts = part_count(s);
    sum_parts(on, args, parts);
#pragma omp parallel for num_threads(threads_for(on, s->outputs *sum_width(s)))
    for (int64_t output = 0; output < s->outputs; output++)
        add_parts(args, parts, output);
}
