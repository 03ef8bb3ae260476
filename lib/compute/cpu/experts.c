/* The grouped products. Each expert's result is cut into tasks, which the threads take in turn. A task does all of its
 * sums itself, so the cuts never change a bit.
 *
 * An expert has few rows, so its weights come from main memory and serve only briefly. They are therefore packed in
 * small blocks, and each block is fetched while the one before is multiplied. */
#include <stdatomic.h>

#include "compute/cpu/strip.h"

enum { DEPTH = 256, BLOCK_COLUMNS = 64, BLOCK_FLOATS = DEPTH * BLOCK_COLUMNS };
enum { MOST_ROWS = (THREAD_WORKSPACE_FLOATS - BLOCK_FLOATS) / DEPTH / TILE_ROWS * TILE_ROWS };
enum { TASKS_PER_THREAD = 16 };

/* A rectangle of one expert's result. */
typedef struct {
    int64_t expert, top, bottom, left, right;
} task;

/* The size of an expert's result, and of its tasks. */
typedef struct {
    int64_t rows, columns, task_rows, task_columns;
} task_grid;

typedef struct {
    const expert_groups *groups;
    const void *args;
    int64_t work; /* in all: the products of two numbers */
    task_grid (*cut)(const void *args, int64_t group_rows, int64_t wanted_tasks);
    void (*run)(const void *args, const task *each, float *workspace);
} job;

/* A thread goes through the experts once, and runs the tasks whose numbers it draws. */
static void take_tasks(const job *of, int threads, atomic_int_fast64_t *next, float *workspace) {
    const int64_t all_tasks = threads > 1 ? threads * TASKS_PER_THREAD : 1;
    int64_t drawn = atomic_fetch_add(next, 1), first = 0;
    for (int64_t e = 0; e < of->groups->experts; e++) {
        const int64_t size = expert_size(of->groups, e);
        if (size == 0)
            continue;
        const task_grid grid = of->cut(of->args, size, divide_up(size * all_tasks, expert_rows(of->groups)));
        const int64_t across = divide_up(grid.columns, grid.task_columns),
                      count = across * divide_up(grid.rows, grid.task_rows);
        for (; drawn < first + count; drawn = atomic_fetch_add(next, 1)) {
            const int64_t top = (drawn - first) / across * grid.task_rows,
                          left = (drawn - first) % across * grid.task_columns;
            const task each = {e, top, MIN(top + grid.task_rows, grid.rows), left,
                               MIN(left + grid.task_columns, grid.columns)};
            of->run(of->args, &each, workspace);
        }
        first += count;
    }
}

static void run_job(device *on, const job *of) {
    const int threads = threads_for(on, of->work / LANES);
    atomic_int_fast64_t next = 0;
#pragma omp parallel num_threads(threads)
    take_tasks(of, threads, &next, on->workspace + (int64_t)omp_get_thread_num() * THREAD_WORKSPACE_FLOATS);
}

static const float *operand_row(const expert_groups *groups, const grouped_operand *of, int64_t width, int64_t row) {
    return of->data + grouped_row(groups, of, row) * width;
}

/* ---- grouped_matmul ---- */

typedef struct {
    const grouped_matmul_args *args;
    dtype rounding; /* of decoded weights */
} product;

static task_grid cut_product(const void *context, int64_t rows, int64_t wanted) {
    const grouped_matmul_args *args = ((const product *)context)->args;
    const int64_t task_rows = even_piece(rows, MOST_ROWS, TILE_ROWS),
                  across = divide_up(wanted * task_rows, rows + TILE_ROWS);
    return (task_grid){rows, args->n, task_rows, round_up(divide_up(args->n, across), BLOCK_COLUMNS)};
}

static matmul_operand expert_matrix(const grouped_matmul_args *args, int64_t expert) {
    return (matmul_operand){typed_at(args->b_type, args->b, expert * args->n * args->k),
                            args->b_transposed ? args->k : args->n, args->b_transposed};
}

/* Copies `depth` columns of `count` rows, and pads them with zeros to whole strips. */
static void gather_strips(float *to, const grouped_matmul_args *args, int64_t first, int64_t count, int64_t p,
                          int64_t depth) {
    for (int64_t row = 0; row < count; row++) {
        if (row + 2 < count)
            row_prefetch(operand_row(&args->groups, &args->a, args->k, first + row + 2) + p, depth);
        const float *from = operand_row(&args->groups, &args->a, args->k, first + row) + p;
        LANEWISE(depth, vec_store(to + row * depth + i, vec_load(from + i, n), n););
    }
    memset(to + count * depth, 0, (size_t)((round_up(count, TILE_ROWS) - count) * depth) * sizeof(float));
}

static void pack_weights(float *panels, const product *of, int64_t expert, int64_t p, int64_t column,
                         const block *part) {
    const grouped_matmul_args *args = of->args;
    const dtype type = args->b_type;
    const matmul_operand b = expert_matrix(args, expert);
    if (dtype_is_four_bit(type))
        NAMED(pack_four_bit)
    (panels, &(four_bit_matrix){type, of->rounding, args->b, expert * args->n * args->k, b.stride, b.transposed}, p,
     column, part);
    else if (type == DTYPE_F32) pack_typed(panels, DTYPE_F32, false, &b, p, column, part);
    else if (type == DTYPE_BF16) pack_typed(panels, DTYPE_BF16, false, &b, p, column, part);
    else pack_typed(panels, DTYPE_F16, false, &b, p, column, part);
}

/* The block that follows the one at (p, column), to be fetched in the course of that one's tiles. */
static lookahead next_block(const grouped_matmul_args *args, const task *each, int64_t layer, int64_t p,
                            int64_t column) {
    column += BLOCK_COLUMNS;
    if (column >= each->right)
        column = each->left, p += layer;
    if (p >= args->k || dtype_is_four_bit(args->b_type)) /* which are fetched as they are decoded */
        return (lookahead){0};
    const matmul_operand b = expert_matrix(args, each->expert);
    const int64_t depth = MIN(layer, args->k - p), columns = MIN(BLOCK_COLUMNS, each->right - column),
                  per_float = args->b_type == DTYPE_F32 ? 1 : 2, rows = b.transposed ? columns : depth,
                  tiles = divide_up(each->bottom - each->top, TILE_ROWS) * (BLOCK_COLUMNS / TILE_COLUMNS);
    return (lookahead){typed_at(args->b_type, b.data, b.transposed ? column * b.stride + p : p * b.stride + column),
                       b.stride / per_float, (b.transposed ? depth : columns) / per_float, rows,
                       divide_up(rows, tiles)};
}

/* Where a layer of the sum over k goes. */
static block destination(const grouped_matmul_args *args, const task *each, int64_t p, int64_t column) {
    float *out = args->out + (args->groups.offsets[each->expert] + each->top) * args->n + column;
    return (block){.stride = args->n,
                   .out = out,
                   .addend = p || args->accumulate ? out : NULL,
                   .bias = !p && args->bias ? args->bias + each->expert * args->n + column : NULL,
                   .factor = args->factor};
}

static int64_t layer_depth(int64_t k) {
    return even_piece(k, DEPTH, LINE_FLOATS);
}

static void multiply_blocks(const product *of, const task *each, float *workspace) {
    const grouped_matmul_args *args = of->args;
    const int64_t rows = each->bottom - each->top, layer = layer_depth(args->k);
    float *panels = workspace, *strips = workspace + BLOCK_FLOATS;
    for (int64_t p = 0; p < args->k; p += layer) {
        const int64_t depth = MIN(layer, args->k - p);
        gather_strips(strips, args, args->groups.offsets[each->expert] + each->top, rows, p, depth);
        for (int64_t column = each->left; column < each->right; column += BLOCK_COLUMNS) {
            block part = destination(args, each, p, column);
            part.panels = panels, part.depth = depth, part.columns = MIN(BLOCK_COLUMNS, each->right - column);
            pack_weights(panels, of, each->expert, p, column, &part);
            lookahead ahead = next_block(args, each, layer, p, column);
            for (int64_t row = 0; row < rows; row += TILE_ROWS)
                multiply_strip(&part, strips + row * depth, depth, 1, row, MIN(TILE_ROWS, rows - row), &ahead);
        }
    }
}

/* A lone row, as in generation, uses each weight once, so nothing is packed. Its sums are those of a tile. */

INLINE void store_lone(const block *to, int64_t at, vec sum, int64_t n) {
    sum *= to->factor;
    if (to->addend)
        sum += vec_load(to->addend + at, n);
    vec_store(to->out + at, to->bias ? sum + vec_load(to->bias + at, n) : sum, n);
}

/* For whole squares of a transposed matrix. */
INLINE void lone_row_by_squares(const grouped_matmul_args *args, dtype type, const task *each, const float *a) {
    const int64_t k = args->k, layer = layer_depth(k);
    for (int64_t column = each->left; column < each->right; column += LANES) {
        const void *b = typed_at(type, expert_matrix(args, each->expert).data, column * k);
        for (int64_t first = 0; first < k; first += layer) {
            vec sum = {0};
            for (int64_t p = first; p < MIN(first + layer, k); p += LANES) {
                vec square[LANES];
                for (int64_t at = 0; at < LANES * LANES; at += type == DTYPE_F32 ? LINE_FLOATS : 2 * LINE_FLOATS)
                    __builtin_prefetch(typed_at(type, b, (k + p) * LANES + at)); /* the next columns, in order */
#pragma GCC unroll 16
                for (int64_t lane = 0; lane < LANES; lane++)
                    square[lane] = vec_load_typed(type, typed_at(type, b, lane * k + p), LANES);
                vec_transpose(square);
#pragma GCC unroll 16
                for (int64_t lane = 0; lane < LANES; lane++)
                    sum = vec_fma(vec_of(a[p + lane]), square[lane], sum);
            }
            const block to = destination(args, each, first, column);
            store_lone(&to, 0, sum, LANES);
        }
    }
}

INLINE void lone_row_by_rows(const grouped_matmul_args *args, dtype type, const task *each, const float *a,
                             float *sums) {
    const int64_t columns = each->right - each->left, layer = layer_depth(args->k);
    for (int64_t first = 0; first < args->k; first += layer) {
        memset(sums, 0, (size_t)columns * sizeof *sums);
        for (int64_t p = first; p < MIN(first + layer, args->k); p++) {
            const void *b = typed_at(type, expert_matrix(args, each->expert).data, p * args->n + each->left);
            const vec factor = vec_of(a[p]);
            for (int64_t i = 0; i < columns; i += LANES) {
                __builtin_prefetch(typed_at(type, b, 2 * args->n + i));
                const vec weights = vec_load_typed(type, typed_at(type, b, i), LANES);
                vec_store(sums + i, vec_fma(factor, weights, vec_load(sums + i, LANES)), LANES);
            }
        }
        const block to = destination(args, each, first, each->left);
        for (int64_t i = 0; i < columns; i += LANES)
            store_lone(&to, i, vec_load(sums + i, LANES), LANES);
    }
}

INLINE void multiply_lone_row(const grouped_matmul_args *args, dtype type, const task *each, float *workspace) {
    const float *a = operand_row(&args->groups, &args->a, args->k, args->groups.offsets[each->expert] + each->top);
    if (args->b_transposed)
        lone_row_by_squares(args, type, each, a);
    else
        lone_row_by_rows(args, type, each, a, workspace);
}

static void run_product(const void *context, const task *each, float *workspace) {
    const grouped_matmul_args *args = ((const product *)context)->args;
    const bool is_whole = args->n % LANES == 0 && args->k % LANES == 0 && args->n <= THREAD_WORKSPACE_FLOATS;
    if (each->bottom - each->top > 1 || !is_whole || dtype_is_four_bit(args->b_type))
        multiply_blocks(context, each, workspace);
    else if (args->b_type == DTYPE_F32)
        multiply_lone_row(args, DTYPE_F32, each, workspace);
    else if (args->b_type == DTYPE_BF16)
        multiply_lone_row(args, DTYPE_BF16, each, workspace);
    else
        multiply_lone_row(args, DTYPE_F16, each, workspace);
}

KERNEL(grouped_matmul) {
    CHECK(dtype_is_float(args->b_type) || dtype_is_four_bit(args->b_type));
    const product of = {args, on->settings.precision.matrices};
    run_job(on, &(job){&args->groups, &of, expert_rows(&args->groups) * args->n * args->k, cut_product, run_product});
}

/* ---- grouped_weight_grad: the sum runs over the group's rows ---- */

static task_grid cut_weight_grad(const void *context, int64_t rows, int64_t wanted) {
    const grouped_weight_grad_args *args = context;
    const int64_t columns = even_piece(args->n, B_BLOCK_FLOATS / even_piece(rows, MOST_DEPTH, 1), TILE_COLUMNS);
    const int64_t down = divide_up(wanted, divide_up(args->n, columns));
    return (task_grid){args->m, args->n, round_up(divide_up(args->m, down), A_BAND_ROWS), columns};
}

static void gather_panels(float *panels, const grouped_weight_grad_args *args, int64_t first, int64_t left,
                          const block *part) {
    for (int64_t p = 0; p < part->depth; p++) {
        if (p + 2 < part->depth)
            row_prefetch(operand_row(&args->groups, &args->b, args->n, first + p + 2) + left, part->columns);
        const unpacked row = {operand_row(&args->groups, &args->b, args->n, first + p) + left, 0, DTYPE_F32, false};
        panels_from_rows(panels + p * TILE_COLUMNS, part->depth * TILE_COLUMNS, row, 1, part->columns);
    }
}

/* Copies `count` columns of a, from `top` on, into strips of [depth, TILE_ROWS], and fetches those that follow. */
static void gather_band(float *band, const grouped_weight_grad_args *args, int64_t first, int64_t depth, int64_t top,
                        int64_t count) {
    for (int64_t p = 0; p < depth; p++) {
        const float *from = operand_row(&args->groups, &args->a, args->m, first + p) + top;
        row_prefetch(from + A_BAND_ROWS, A_BAND_ROWS);
        float padded[A_BAND_ROWS];
        if (count < A_BAND_ROWS)
            from = memcpy(memset(padded, 0, sizeof padded), from, (size_t)count * sizeof(float));
#pragma GCC unroll 8
        for (int64_t row = 0; row < A_BAND_ROWS; row += TILE_ROWS)
            memcpy(band + row * depth + p * TILE_ROWS, from + row, TILE_ROWS * sizeof(float));
    }
}

static void run_weight_grad(const void *context, const task *each, float *workspace) {
    const grouped_weight_grad_args *args = context;
    const int64_t size = expert_size(&args->groups, each->expert), layer = even_piece(size, MOST_DEPTH, 1);
    float *band = workspace + B_BLOCK_FLOATS, *out = args->out + each->expert * args->m * args->n + each->left;
    for (int64_t p = 0; p < size; p += layer) {
        const int64_t first = args->groups.offsets[each->expert] + p;
        const block part = {workspace,
                            MIN(layer, size - p),
                            each->right - each->left,
                            args->n,
                            .out = out,
                            .addend = p || !args->overwrites ? out : NULL,
                            .factor = args->factor};
        gather_panels(workspace, args, first, each->left, &part);
        for (int64_t top = each->top; top < each->bottom; top += A_BAND_ROWS) {
            const int64_t count = MIN(A_BAND_ROWS, each->bottom - top);
            gather_band(band, args, first, part.depth, top, count);
            for (int64_t row = 0; row < count; row += TILE_ROWS)
                multiply_strip(&part, band + row * part.depth, 1, TILE_ROWS, top + row, MIN(TILE_ROWS, count - row),
                               &(lookahead){0});
        }
    }
}

KERNEL(grouped_weight_grad) {
    run_job(on, &(job){&args->groups, args, expert_rows(&args->groups) * args->m * args->n, cut_weight_grad,
                       run_weight_grad});
}

/* ---- The small ones ---- */

KERNEL(grouped_bias_grad) {
    enum { PIECE = 256 };
    const expert_groups *groups = &args->groups;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads_for(on, expert_rows(groups) * args->width))
    for (int64_t e = 0; e < groups->experts; e++) {
        for (int64_t left = 0; left < args->width; left += PIECE) {
            const int64_t columns = MIN(PIECE, args->width - left);
            float sums[PIECE] = {0};
            for (int64_t row = groups->offsets[e]; row < groups->offsets[e + 1]; row++)
                row_add_scaled(sums, operand_row(groups, &args->x, args->width, row) + left,
                               args->weights ? args->weights[groups->row_choices[row]] : 1, columns);
            row_add_scaled(args->out + e * args->width + left, sums, args->factor, columns);
        }
    }
}

/* So many elements of every expert stay in the cache, while one expert after another takes its own. */
enum { INTERLEAVED_RUN = 64 };

KERNEL(separate_experts) {
    const int64_t experts = args->groups.experts, count = args->count;
#pragma omp parallel for num_threads(threads_for(on, MIN(experts, expert_rows(&args->groups)) * count))
    for (int64_t first = 0; first < count; first += INTERLEAVED_RUN) {
        for (int64_t e = 0; e < experts; e++) {
            const int64_t end = expert_size(&args->groups, e) ? MIN(first + INTERLEAVED_RUN, count) : first;
            if (args->type == DTYPE_F32)
                for (int64_t i = first; i < end; i++)
                    ((float *)args->to)[e * count + i] = ((const float *)args->from)[i * experts + e];
            else
                for (int64_t i = first; i < end; i++)
                    ((uint16_t *)args->to)[e * count + i] = ((const uint16_t *)args->from)[i * experts + e];
        }
    }
}

KERNEL(interleave_experts) {
    const int64_t experts = args->groups.experts, count = args->count;
#pragma omp parallel for num_threads(threads_for(on, experts *count))
    for (int64_t first = 0; first < count; first += INTERLEAVED_RUN) {
        for (int64_t e = 0; e < experts; e++) {
            const int64_t end = expert_size(&args->groups, e) ? MIN(first + INTERLEAVED_RUN, count) : first;
            for (int64_t i = first; i < end; i++)
                args->to[i * experts + e] += args->from[e * count + i];
        }
    }
}
