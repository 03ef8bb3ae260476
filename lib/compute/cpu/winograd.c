/* 3 x 3 convolutions without stride in a quarter of the multiplications: Winograd's F(4 x 4, 3 x 3).
 *
 * The result is cut into *squares* of 4 x 4 pixels, each of which sees a *patch* of 6 x 6. Patches and filters are
 * evaluated at 36 *points*, where the convolution is one matmul over the channels, and the square is interpolated from
 * those. The points are 0, +-NEAR, +-FAR and infinity along each axis, which round far less than the usual 1 and 2. */
#include "compute/cpu/cpu.h"
#include "compute/cpu/tile.h"

enum { TAPS = 3, SQUARE = 4, PATCH = 6, POINTS = PATCH * PATCH, CHANNEL_UNIT = 32 };
/* Squares at a time: for one thread, whose points stay in its cache; and for all together, in the weights' gradient. */
enum { OWN_SQUARES = 48, SHARED_SQUARES = 128 };

#define NEAR 0.625F
#define FAR 1.5F
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)
#define ZERO_WEIGHT (1 / (NEAR2 * FAR2))
#define NEAR_WEIGHT (0.5F / (NEAR2 * (NEAR2 - FAR2)))
#define FAR_WEIGHT (0.5F / (FAR2 * (FAR2 - NEAR2)))

#define EACH_UP_TO(index, count) _Pragma("GCC unroll 6") for (int64_t index = 0; index < (count); index++)

INLINE vec scaled_sum(float factor, vec x, vec addend) {
    return vec_fma(vec_of(factor), x, addend);
}

/* The five transforms, along one axis. */

INLINE void patch_to_points(const vec *d, vec *to) {
    const vec near_even = scaled_sum(-FAR2, d[2], d[4]), near_odd = scaled_sum(-FAR2, d[1], d[3]);
    const vec far_even = scaled_sum(-NEAR2, d[2], d[4]), far_odd = scaled_sum(-NEAR2, d[1], d[3]);
    to[0] = scaled_sum(-NEAR2, scaled_sum(-FAR2, d[0], d[2]), near_even);
    to[1] = scaled_sum(NEAR, near_odd, near_even), to[2] = scaled_sum(-NEAR, near_odd, near_even);
    to[3] = scaled_sum(FAR, far_odd, far_even), to[4] = scaled_sum(-FAR, far_odd, far_even);
    to[5] = scaled_sum(-NEAR2, near_odd, scaled_sum(-FAR2, d[3], d[5]));
}

INLINE void filter_to_points(const vec *g, vec *to) {
    const vec near = scaled_sum(NEAR2, g[2], g[0]), far = scaled_sum(FAR2, g[2], g[0]);
    to[0] = g[0] * ZERO_WEIGHT;
    to[1] = scaled_sum(NEAR, g[1], near) * NEAR_WEIGHT, to[2] = scaled_sum(-NEAR, g[1], near) * NEAR_WEIGHT;
    to[3] = scaled_sum(FAR, g[1], far) * FAR_WEIGHT, to[4] = scaled_sum(-FAR, g[1], far) * FAR_WEIGHT;
    to[5] = g[2];
}

INLINE void points_to_square(const vec *m, vec *to) {
    const vec near_even = m[1] + m[2], near_odd = (m[1] - m[2]) * NEAR;
    const vec far_even = m[3] + m[4], far_odd = (m[3] - m[4]) * FAR;
    to[0] = m[0] + near_even + far_even;
    to[1] = near_odd + far_odd;
    to[2] = scaled_sum(NEAR2, near_even, far_even * FAR2);
    to[3] = scaled_sum(NEAR2, near_odd, scaled_sum(FAR2, far_odd, m[5]));
}

/* The transposes of the last two, for the weights' gradient. */

INLINE void square_to_points(const vec *y, vec *to) {
    const vec near_even = scaled_sum(NEAR2, y[2], y[0]), near_odd = scaled_sum(NEAR2, y[3], y[1]);
    const vec far_even = scaled_sum(FAR2, y[2], y[0]), far_odd = scaled_sum(FAR2, y[3], y[1]);
    to[0] = y[0];
    to[1] = scaled_sum(NEAR, near_odd, near_even), to[2] = scaled_sum(-NEAR, near_odd, near_even);
    to[3] = scaled_sum(FAR, far_odd, far_even), to[4] = scaled_sum(-FAR, far_odd, far_even);
    to[5] = y[3];
}

INLINE void points_to_filter(const vec *u, vec *to) {
    const vec near = (u[1] + u[2]) * NEAR_WEIGHT, far = (u[3] + u[4]) * FAR_WEIGHT;
    to[0] = scaled_sum(ZERO_WEIGHT, u[0], near + far);
    to[1] = scaled_sum(NEAR * NEAR_WEIGHT, u[1] - u[2], (u[3] - u[4]) * (FAR * FAR_WEIGHT));
    to[2] = scaled_sum(NEAR2, near, scaled_sum(FAR2, far, u[5]));
}

typedef void transform(const vec *from, vec *to);

/* Where the rows and the columns of a small matrix of vectors lie. Only [top, bottom) x [left, right) exist: the rest
 * is read as zeros, and not written. */
typedef struct {
    float *start;
    int64_t origin, down, across;
    int64_t top, bottom, left, right;
} grid;

INLINE grid whole_grid(float *start, int64_t side, int64_t stride) {
    return (grid){start, 0, side * stride, stride, 0, side, 0, side};
}

INLINE float *grid_at(grid g, int64_t y, int64_t x) {
    return g.start + (g.origin + y * g.down + x * g.across);
}

INLINE bool grid_has(grid g, int64_t y, int64_t x) {
    return y >= g.top && y < g.bottom && x >= g.left && x < g.right;
}

INLINE void along_both_axes(transform *apply, grid from, int64_t from_side, grid to, int64_t to_side, bool adds) {
    vec half[PATCH][PATCH], in[PATCH], out[PATCH];
    EACH_UP_TO (y, from_side) {
        EACH_UP_TO (x, from_side)
            in[x] = grid_has(from, y, x) ? vec_load(grid_at(from, y, x), LANES) : vec_of(0);
        apply(in, out);
        EACH_UP_TO (x, to_side)
            half[x][y] = out[x];
    }
    EACH_UP_TO (x, to_side) {
        apply(half[x], out);
        EACH_UP_TO (y, to_side)
            if (grid_has(to, y, x))
                vec_store(grid_at(to, y, x), adds ? out[y] + vec_load(grid_at(to, y, x), LANES) : out[y], LANES);
    }
}

static int64_t squares_across(const window_shape *shape) {
    return divide_up(shape->side, SQUARE);
}

static int64_t square_count(const window_shape *shape) {
    return shape->images * squares_across(shape) * squares_across(shape);
}

/* A square's pixels, or with a `margin` of 1 its patch. */
static grid pixels_of(const window_shape *shape, const float *images, int64_t channels, int64_t square,
                      int64_t margin) {
    const int64_t across = squares_across(shape), side = shape->side, image = square / (across * across);
    const int64_t y = square / across % across * SQUARE - margin, x = square % across * SQUARE - margin;
    return (grid){
        (float *)images, ((image * side + y) * side + x) * channels, side * channels, channels, -y, side - y, -x,
        side - x};
}

/* A matrix for each point, whose columns are channels: plain, or cut into tile.h's panels. */
typedef struct {
    float *start;
    int64_t columns, row_floats, panel_floats, point_floats;
} matrices;

static matrices plain_matrices(float *start, int64_t rows, int64_t columns) {
    const int64_t row_floats = columns + LINE_FLOATS;
    return (matrices){start, columns, row_floats, TILE_COLUMNS, round_up(rows, TILE_ROWS) * row_floats + LINE_FLOATS};
}

static matrices panel_matrices(float *start, int64_t rows, int64_t columns) {
    return (matrices){start, columns, TILE_COLUMNS, rows * TILE_COLUMNS, rows * columns + LINE_FLOATS};
}

INLINE float *element_at(const matrices *m, int64_t point, int64_t row, int64_t column) {
    return m->start + point * m->point_floats + row * m->row_floats +
           (int64_t)((uint64_t)column / TILE_COLUMNS) * m->panel_floats + (uint64_t)column % TILE_COLUMNS;
}

INLINE grid points_at(const matrices *m, int64_t row, int64_t column) {
    return whole_grid(element_at(m, 0, row, column), PATCH, m->point_floats);
}

static void take_patch(grid pixels, matrices to, int64_t row) {
    for (int64_t channel = 0; channel < to.columns; channel += LANES, pixels.origin += LANES)
        along_both_axes(patch_to_points, pixels, PATCH, points_at(&to, row, channel), PATCH, false);
}

static void take_square(grid pixels, matrices to, int64_t row) {
    for (int64_t channel = 0; channel < to.columns; channel += LANES, pixels.origin += LANES)
        along_both_axes(square_to_points, pixels, SQUARE, points_at(&to, row, channel), PATCH, false);
}

static void give_square(matrices from, int64_t row, grid pixels, bool adds) {
    for (int64_t channel = 0; channel < from.columns; channel += LANES, pixels.origin += LANES)
        along_both_axes(points_to_square, points_at(&from, row, channel), PATCH, pixels, SQUARE, adds);
}

/* Of LANES channels of the destination, from `column` on. Backward, the filters are turned round. */
static void take_filters(const window_sweep *s, matrices to, int64_t column) {
    const int64_t taps = (int64_t)TAPS * TAPS, filter = s->shape->inputs * taps;
    const int64_t row_stride = s->backward ? filter : taps, lane_stride = s->backward ? taps : filter;
    for (int64_t row = 0; row < s->depth; row++) {
        float gathered[TAPS * TAPS][LANES], widened[TAPS * TAPS];
        for (int64_t lane = 0; lane < LANES; lane++) {
            const void *from = typed_at(s->weight_type, s->weights, row * row_stride + (column + lane) * lane_stride);
            if (s->weight_type != DTYPE_F32)
                dtype_widen(s->weight_type, from, widened, taps), from = widened;
#pragma GCC unroll 9
            for (int64_t tap = 0; tap < taps; tap++)
                gathered[tap][lane] = ((const float *)from)[tap];
        }
        const grid filters =
            s->backward ? whole_grid(gathered[taps - 1], TAPS, -LANES) : whole_grid(gathered[0], TAPS, LANES);
        along_both_axes(filter_to_points, filters, TAPS, points_at(&to, row, column), PATCH, false);
    }
}

/* out[rows, columns] = left[rows, depth] times the panels of `right`, for one point. */
INLINE void multiply(const matrices *left, bool transposed, const matrices *right, const matrices *out, int64_t point,
                     int64_t rows, int64_t depth, bool adds) {
    const int64_t row_stride = transposed ? 1 : left->row_floats, depth_stride = transposed ? left->row_floats : 1;
    const int64_t ahead = round_up(divide_up(depth * TILE_COLUMNS, divide_up(rows, TILE_ROWS)), LINE_FLOATS);
    for (int64_t column = 0; column < right->columns; column += TILE_COLUMNS) {
        const float *panel = element_at(right, point, 0, column), *next = panel + right->panel_floats;
        for (int64_t row = 0; row < rows; row += TILE_ROWS) {
            float *to = element_at(out, point, row, column);
            for (int64_t at = 0; at < ahead; at += LINE_FLOATS, next += LINE_FLOATS)
                __builtin_prefetch(next, 0, 2);
            tile t =
                tile_product(element_at(left, point, 0, 0) + row * row_stride, row_stride, depth_stride, panel, depth);
            if (adds)
                tile_add(&t, to, out->row_floats);
            tile_store(&t, to, out->row_floats);
        }
    }
}

static int64_t own_squares(const device *on, const window_shape *shape) {
    const int64_t each = divide_up(square_count(shape), on->settings.threads);
    return even_piece(each, OWN_SQUARES, TILE_ROWS);
}

/* Each point's product takes the place of the point before, so there is one more. */
static int64_t own_floats(const window_shape *shape) {
    return (POINTS + 1) * plain_matrices(NULL, OWN_SQUARES, MAX(shape->inputs, shape->outputs)).point_floats;
}

static void sweep_squares(const window_sweep *s, const matrices *filters, int64_t first, int64_t count, float *room) {
    matrices products = plain_matrices(room, count, MAX(s->depth, s->width)), patches = products;
    products.columns = s->width;
    patches.columns = s->depth, patches.start += patches.point_floats;
    for (int64_t row = 0; row < round_up(count, TILE_ROWS); row++) /* a tile reads all its rows */
        take_patch(pixels_of(s->shape, s->source, s->depth, first + MIN(row, count - 1), 1), patches, row);
    for (int64_t point = 0; point < POINTS; point++)
        multiply(&patches, false, filters, &products, point, count, s->depth, false);
    for (int64_t row = 0; row < count; row++)
        give_square(products, row, pixels_of(s->shape, s->destination, s->width, first + row, 0), s->accumulates);
}

void NAMED(winograd_sweep)(const device *on, const window_sweep *s, float *workspace) {
    const matrices filters = panel_matrices(workspace, s->depth, s->width);
    const int64_t squares = square_count(s->shape), each = own_squares(on, s->shape);
#pragma omp parallel num_threads(on->settings.threads)
    {
        float *room = workspace + POINTS * filters.point_floats + omp_get_thread_num() * own_floats(s->shape);
#pragma omp for
        for (int64_t column = 0; column < s->width; column += LANES)
            take_filters(s, filters, column);
#pragma omp for schedule(dynamic)
        for (int64_t first = 0; first < squares; first += each)
            sweep_squares(s, &filters, first, MIN(each, squares - first), room);
    }
}

static void add_filters(const convolve_weight_grad_args *args, matrices sums, int64_t output) {
    const int64_t taps = (int64_t)TAPS * TAPS;
    float *grad = args->weight_grad + output * sums.columns * taps;
    for (int64_t input = 0; input < sums.columns; input += LANES) {
        float filters[TAPS * TAPS][LANES];
        along_both_axes(points_to_filter, points_at(&sums, output, input), PATCH, whole_grid(filters[0], TAPS, LANES),
                        TAPS, false);
        for (int64_t lane = 0; lane < LANES; lane++, grad += taps) {
#pragma GCC unroll 9
            for (int64_t tap = 0; tap < taps; tap++)
                grad[tap] += filters[tap][lane] * args->factor;
        }
    }
}

/* In this order in the workspace. */
typedef struct {
    matrices sums, patches, squares;
    int64_t floats;
} gradient_room;

static gradient_room lay_out_gradient(const window_shape *shape, float *workspace) {
    const int64_t rows = MIN(square_count(shape), SHARED_SQUARES);
    gradient_room room = {plain_matrices(NULL, shape->outputs, shape->inputs),
                          panel_matrices(NULL, rows, shape->inputs), plain_matrices(NULL, rows, shape->outputs), 0};
    matrices *const all[] = {&room.sums, &room.patches, &room.squares};
    for (size_t i = 0; i < COUNT(all); room.floats += POINTS * all[i++]->point_floats)
        all[i]->start = workspace ? workspace + room.floats : NULL;
    return room;
}

void NAMED(winograd_weight_grad)(const device *on, const convolve_weight_grad_args *args) {
    const window_shape *s = &args->of.shape;
    const gradient_room room = lay_out_gradient(s, args->of.workspace);
    const int64_t squares = square_count(s), each = even_piece(squares, SHARED_SQUARES, 1);
#pragma omp parallel num_threads(on->settings.threads)
    {
        for (int64_t first = 0; first < squares; first += each) {
            const int64_t count = MIN(each, squares - first);
#pragma omp for
            for (int64_t row = 0; row < count; row++) {
                take_patch(pixels_of(s, args->x, s->inputs, first + row, 1), room.patches, row);
                take_square(pixels_of(s, args->out_grad, s->outputs, first + row, 0), room.squares, row);
                /* The last tile reads past the last channel. */
                for (int64_t point = 0; s->outputs % TILE_ROWS && first == 0 && point < POINTS; point++)
                    memset(element_at(&room.squares, point, row, s->outputs), 0, TILE_ROWS * sizeof(float));
            }
#pragma omp for
            for (int64_t point = 0; point < POINTS; point++)
                multiply(&room.squares, true, &room.patches, &room.sums, point, s->outputs, count, first > 0);
        }
#pragma omp for
        for (int64_t output = 0; output < s->outputs; output++)
            add_filters(args, room.sums, output);
    }
}

/* It must halve the work, with squares that overhang small images; and have enough of them to repay the filters'. */
bool NAMED(winograd_suits)(const window_shape *shape) {
    const int64_t direct = TAPS * shape->side - 2, transformed = PATCH * squares_across(shape);
    return shape->kernel == TAPS && shape->stride == 1 && shape->inputs % CHANNEL_UNIT == 0 &&
           shape->outputs % CHANNEL_UNIT == 0 && direct * direct >= 2 * transformed * transformed &&
           8 * square_count(shape) >= MAX(shape->inputs, shape->outputs);
}

int64_t NAMED(winograd_workspace_floats)(const device *on, const window_shape *shape) {
    const int64_t of_sweep = POINTS * panel_matrices(NULL, shape->inputs, shape->outputs).point_floats +
                             on->settings.threads * own_floats(shape);
    const int64_t of_gradient = lay_out_gradient(shape, NULL).floats;
    return MAX(of_sweep, of_gradient);
}
