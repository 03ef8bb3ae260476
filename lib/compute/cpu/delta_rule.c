/* The gated delta rule in the chunks of delta_kernels.h. One thread takes a head through a whole record.
 *
 * The gradient first runs forward again, and keeps U and the state before each chunk. It then takes the chunks in
 * reverse. With dS the gradient of the state after the chunk, and W what beta multiplies in U:
 *
 *     dV = dW = beta (P^T dOut + D[last] K dS - L^T dW),  dP = dOut U^T,  dL = -dW U^T
 *     dQ = gamma dOut S^T + (D * dP) K
 *     dK = -gamma dW S^T + D[last] U dS^T + (D * dP)^T Q + (D * dL + (D * dL)^T) K
 *     the earlier dS = gamma[last] dS + Q^T (gamma dOut) - K^T (gamma dW) */
#include "compute/cpu/cpu.h"
#include "compute/cpu/delta_products.h"

enum { CHUNK = 8 * TILE_ROWS, CHUNK_COLUMNS = (CHUNK + TILE_COLUMNS - 1) / TILE_COLUMNS * TILE_COLUMNS };

/* A smaller gate or decay counts as 0, so that products are no slow subnormals. */
#define NEGLIGIBLE 0x1p-60F

/* A thread's part of the workspace. Where two matrices share one, the second follows the first's last tile. */
typedef struct {
    matrix state, qk, k_transposed, u, decays, p, minus_l;
    matrix out; /* in the gradient dOut, then dW */
    /* For the gradient, in which `u` has a whole record and `state` becomes dS. */
    matrix qk_grad, u_transposed, p_grad, minus_l_grad, state_transposed;
    matrix states;                /* transposed: before each chunk but the first */
    int64_t chunk_floats, floats; /* without and with what grows with the record */
} buffers;

typedef struct {
    const delta_rule_args *args;
    buffers in;
    int64_t head, keys, values; /* the last two are widths */
    int64_t record_start, record_end;
    /* The chunk. Zeros fill its last tile, from `count` to `rows`. */
    int64_t first, count, rows;
    bool has_state; /* else the state before it is zero */
    matrix q, k, u;
    delta_gates gates[CHUNK];
    float beta[CHUNK], gamma[CHUNK];
    const float *to_end; /* D[last] */
    float inverse_norms[2][CHUNK];
} head_task;

static matrix reserve(buffers *b, float *workspace, int64_t rows, int64_t columns) {
    const matrix made = {workspace ? workspace + b->floats : NULL, pitch_for(columns)};
    b->floats += rows * made.pitch;
    return made;
}

/* Without a workspace it only counts. */
static buffers buffers_in(float *workspace, const delta_shape *shape, bool gradient) {
    const int64_t keys = round_up(shape->layout.key_width, LANES), values = round_up(shape->layout.value_width, LANES);
    const int64_t chunks = gradient ? divide_up(shape->longest_record, CHUNK) : 1;
    buffers b = {0};
    b.state = reserve(&b, workspace, round_up(keys, TILE_ROWS), values);
    b.qk = reserve(&b, workspace, 2 * CHUNK, keys);
    b.k_transposed = reserve(&b, workspace, keys, CHUNK);
    b.decays = reserve(&b, workspace, CHUNK, CHUNK);
    b.p = reserve(&b, workspace, CHUNK, CHUNK);
    b.minus_l = reserve(&b, workspace, CHUNK, CHUNK);
    b.out = reserve(&b, workspace, gradient ? 2 * CHUNK : CHUNK, values);
    if (gradient) {
        b.qk_grad = reserve(&b, workspace, 2 * CHUNK, keys);
        b.u_transposed = reserve(&b, workspace, values, CHUNK);
        b.p_grad = reserve(&b, workspace, CHUNK, CHUNK);
        b.minus_l_grad = reserve(&b, workspace, CHUNK, CHUNK);
        b.state_transposed = reserve(&b, workspace, values, keys);
    }
    b.chunk_floats = b.floats;
    b.u = reserve(&b, workspace, chunks * CHUNK, values);
    b.states = reserve(&b, workspace, (chunks - 1) * values, keys);
    return b;
}

/* The gradient's workspace starts with two sums for each record and head: for a_log and for dt_bias. */
static int64_t sums_floats(const delta_shape *shape, bool gradient) {
    return gradient ? round_up(2 * shape->records * shape->layout.value_heads, LINE_FLOATS) : 0;
}

int64_t NAMED(delta_workspace_floats)(const device *on, const delta_shape *shape, bool gradient) {
    /* Long records are few. Shorter ones need less for each thread, so more threads find room. */
    const int64_t longest_tasks = shape->layout.value_heads * divide_up(shape->tokens, shape->longest_record);
    const int64_t threads = gradient ? MIN(on->settings.threads, longest_tasks) : on->settings.threads;
    return sums_floats(shape, gradient) + threads * buffers_in(NULL, shape, gradient).floats;
}

static int threads_with_room(const device *on, const delta_rule_args *args, bool gradient, int64_t tasks) {
    const int64_t room = args->workspace_floats - sums_floats(&args->shape, gradient);
    const int64_t wanted = MIN(tasks, threads_for(on, args->shape.tokens * delta_state_floats(&args->shape.layout)));
    return (int)MAX(1, MIN(wanted, room / buffers_in(NULL, &args->shape, gradient).floats));
}

static void begin_thread(head_task *h, const delta_rule_args *args, bool gradient) {
    const delta_shape *shape = &args->shape;
    float *own = args->workspace + sums_floats(shape, gradient) +
                 omp_get_thread_num() * buffers_in(NULL, shape, gradient).floats;
    *h = (head_task){args, buffers_in(own, shape, gradient), .keys = shape->layout.key_width,
                     .values = shape->layout.value_width};
    memset(own, 0, (size_t)h->in.chunk_floats * sizeof(float)); /* old bits in the padding may be subnormals */
}

static void begin_head(head_task *h, int64_t record, int64_t head) {
    h->head = head;
    h->record_start = h->args->offsets[record];
    h->record_end = h->args->offsets[record + 1];
}

/* ---- A chunk, forward ---- */

static float unless_negligible(float x) {
    return x < NEGLIGIBLE ? 0 : x;
}

/* Each row of D is the one before times an alpha. That is more exact than the exponential of a difference. */
static void load_gates(head_task *h) {
    const delta_rule_args *args = h->args;
    const int64_t heads = args->shape.layout.value_heads;
    for (int64_t row = 0; row < h->rows; row++) {
        h->gates[row] = (delta_gates){0};
        if (row < h->count) {
            const float *ab = args->ab + (h->first + row) * 2 * heads + h->head;
            h->gates[row] = delta_gates_of(ab[0], ab[heads], args->a_log[h->head], args->dt_bias[h->head]);
        }
        const float alpha = unless_negligible(expf(h->gates[row].log_alpha));
        h->beta[row] = unless_negligible(h->gates[row].beta);
        h->gamma[row] = unless_negligible(row ? h->gamma[row - 1] * alpha : alpha);
        for (int64_t column = 0; column < CHUNK_COLUMNS; column += LANES) {
            const vec decay = row ? vec_load(row_of(h->in.decays, row - 1) + column, LANES) * alpha : vec_of(0);
            const vec diagonal = (vec)((vec_lane_numbers() == (int32_t)(row - column)) & (vec_mask)vec_of(1));
            vec_store(row_of(h->in.decays, row) + column, vec_select(decay < NEGLIGIBLE, diagonal, decay), LANES);
        }
    }
    h->to_end = row_of(h->in.decays, h->count - 1);
}

static const float *qkv_row(const head_task *h, int64_t row) {
    return h->args->qkv + (h->first + row) * delta_qkv_width(&h->args->shape.layout);
}

static float query_scale(const head_task *h) {
    return 1 / sqrtf((float)h->keys);
}

static void load_units(const head_task *h, matrix to, int64_t column, float scale, float *inverse_norms) {
    for (int64_t row = 0; row < h->count; row++) {
        const float *x = qkv_row(h, row) + column;
        row_prefetch(qkv_row(h, MIN(row + 4, h->count - 1)) + column, h->keys);
        inverse_norms[row] = 1 / sqrtf(row_dot(x, x, h->keys) + DELTA_EPSILON);
        row_scale(row_of(to, row), x, scale * inverse_norms[row], h->keys);
    }
    clear_rows(to, h->count, h->rows);
}

/* m = sign * D * m below the diagonal, and on it if `diagonal` is 1. The rest, which may hold anything, becomes 0. */
static void decay_triangle(const head_task *h, matrix m, float sign, int64_t diagonal) {
    for (int64_t row = 0; row < h->rows; row++) {
        for (int64_t column = 0; column < MIN(row + TILE_ROWS, h->rows); column += LANES) {
            float *at = row_of(m, row) + column;
            const vec decayed = vec_load(at, LANES) * vec_load(row_of(h->in.decays, row) + column, LANES) * sign;
            vec_store(at, vec_select(vec_first_lanes(row + diagonal - column), decayed, vec_of(0)), LANES);
        }
    }
}

static void score(const head_task *h, matrix scores, matrix left, float sign, int64_t diagonal) {
    MULTIPLY(scores, left, h->in.k_transposed, h->rows, h->rows, h->keys, .triangle = LOWER_RESULT);
    decay_triangle(h, scores, sign, diagonal);
}

/* The gates, K and L. */
static void begin_chunk(head_task *h, int64_t first, matrix u) {
    h->first = first;
    h->count = MIN(CHUNK, h->record_end - first);
    h->rows = round_up(h->count, TILE_ROWS);
    h->has_state = first > h->record_start;
    h->q = h->in.qk;
    h->k = rows_from(h->q, h->rows);
    h->u = u;
    load_gates(h);
    load_units(h, h->k, delta_columns(&h->args->shape.layout, h->head).key, 1, h->inverse_norms[1]);
    transpose(h->in.k_transposed, h->k, h->rows, h->keys);
    score(h, h->in.minus_l, h->k, -1, 0);
}

/* Q and P. */
static void load_queries(head_task *h) {
    load_units(h, h->q, delta_columns(&h->args->shape.layout, h->head).query, query_scale(h), h->inverse_norms[0]);
    score(h, h->in.p, h->q, 1, 1);
}

static void solve_u(const head_task *h) {
    const int64_t column = delta_columns(&h->args->shape.layout, h->head).value;
    if (h->has_state) {
        MULTIPLY(h->u, h->k, h->in.state, h->rows, h->values, h->keys, .keep = 0);
        for (int64_t row = 0; row < h->count; row++) {
            const float *v = qkv_row(h, row) + column;
            float *u = row_of(h->u, row);
            row_prefetch(qkv_row(h, MIN(row + 4, h->count - 1)) + column, h->values);
            LANEWISE(h->values, vec_store(u + i, vec_load(v + i, n) - h->gamma[row] * vec_load(u + i, n), n););
        }
    } else {
        copy_rows(h->u, qkv_row(h, 0) + column, delta_qkv_width(&h->args->shape.layout), h->count, h->values);
        clear_rows(h->u, h->count, h->rows);
    }
    solve(false, h->u, h->in.minus_l, h->beta, h->rows, h->values);
}

/* It uses K up. */
static void advance_state(const head_task *h) {
    scale_rows(h->k, h->to_end, 1, h->count, h->keys);
    MULTIPLY(h->in.state, h->k, h->u, h->keys, h->values, h->count, .keep = h->has_state ? h->gamma[h->count - 1] : 0,
             .transposed = true);
}

static bool is_last_chunk(const head_task *h) {
    return h->first + h->count == h->record_end;
}

static int64_t out_stride(const head_task *h) {
    return h->args->shape.layout.value_heads * h->values;
}

static int64_t out_start(const head_task *h) {
    return h->first * out_stride(h) + h->head * h->values;
}

static void write_out(head_task *h) {
    const matrix out = h->in.out;
    load_queries(h);
    if (h->has_state) {
        scale_rows(h->q, h->gamma, 1, h->count, h->keys);
        MULTIPLY(out, h->q, h->in.state, h->rows, h->values, h->keys, .keep = 0);
    }
    MULTIPLY(out, h->in.p, h->u, h->rows, h->values, h->count, .keep = h->has_state, .triangle = LOWER_LEFT);
    copy_rows((matrix){h->args->out + out_start(h), out_stride(h)}, out.at, out.pitch, h->count, h->values);
}

static void run_head(head_task *h) {
    for (int64_t first = h->record_start; first < h->record_end; first += CHUNK) {
        begin_chunk(h, first, h->in.u);
        solve_u(h);
        write_out(h);
        if (!is_last_chunk(h))
            advance_state(h);
    }
}

KERNEL(delta_rule) {
    const int64_t heads = args->shape.layout.value_heads, tasks = args->shape.records * heads;
#pragma omp parallel num_threads(threads_with_room(on, args, false, tasks))
    {
        head_task h;
        begin_thread(&h, args, false);
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < tasks; task++) {
            begin_head(&h, task / heads, task % heads);
            run_head(&h);
        }
    }
}

/* ---- A chunk, backward ---- */

/* The gradient of log(alpha) at a token is the sum over all paths that decay there, of each path's part in the loss.
 * Summing just those, rather than taking differences of running sums, keeps it exact under strong decay. */
typedef struct {
    float across;                /* from the state before the chunk to the state after it */
    float from_state[CHUNK];     /* from the state before it to each token */
    float onward[CHUNK_COLUMNS]; /* from each token to the state after it */
} decay_paths;

static matrix saved_state(const head_task *h, int64_t first) {
    return rows_from(h->in.states, ((first - h->record_start) / CHUNK - 1) * round_up(h->values, LANES));
}

static float *ab_grad_at(const head_task *h, const delta_rule_grad_args *args, int64_t row, int64_t which) {
    return args->ab_grad + ((h->first + row) * 2 + which) * h->args->shape.layout.value_heads + h->head;
}

/* dOut and dW, and from them the gradients of V, b, P and L. */
static void solve_grad(const head_task *h, const delta_rule_grad_args *args, decay_paths *paths) {
    const delta_layout *layout = &h->args->shape.layout;
    const matrix out_grad = h->in.out, w_grad = rows_from(out_grad, h->rows);
    copy_rows(out_grad, args->out_grad + out_start(h), out_stride(h), h->count, h->values);
    clear_rows(out_grad, h->count, h->rows);
    if (!is_last_chunk(h)) {
        MULTIPLY(w_grad, h->k, h->in.state, h->rows, h->values, h->keys, .keep = 0);
        scale_rows(w_grad, h->to_end, 1, h->count, h->values);
        for (int64_t row = 0; row < h->count; row++)
            paths->onward[row] = row_dot(row_of(w_grad, row), row_of(h->u, row), h->values);
    }
    MULTIPLY(w_grad, h->in.p, out_grad, h->rows, h->values, h->rows, .keep = !is_last_chunk(h), .transposed = true,
             .triangle = UPPER_LEFT);
    solve(true, w_grad, h->in.minus_l, h->beta, h->rows, h->values);
    const matrix qkv_grad = {args->qkv_grad + delta_columns(layout, h->head).value, delta_qkv_width(layout)};
    copy_rows(rows_from(qkv_grad, h->first), w_grad.at, w_grad.pitch, h->count, h->values);
    for (int64_t row = 0; row < h->count; row++) {
        const float beta = h->beta[row], twice_gated = row_dot(row_of(w_grad, row), row_of(h->u, row), h->values);
        *ab_grad_at(h, args, row, 1) = beta != 0 ? twice_gated / beta * (1 - beta) : 0;
    }
    transpose(h->in.u_transposed, h->u, h->rows, h->values);
    MULTIPLY(h->in.p_grad, out_grad, h->in.u_transposed, h->rows, h->rows, h->values, .triangle = LOWER_RESULT);
    MULTIPLY(h->in.minus_l_grad, w_grad, h->in.u_transposed, h->rows, h->rows, h->values, .triangle = LOWER_RESULT);
}

/* What dQ and dK get through the two states, and the earlier dS. It uses U, dOut and dW up. */
static void state_grads(const head_task *h, decay_paths *paths) {
    const matrix q_grad = h->in.qk_grad, k_grad = rows_from(q_grad, h->rows);
    const float whole_decay = is_last_chunk(h) ? 0 : h->gamma[h->count - 1];
    if (h->has_state) {
        scale_rows(h->in.out, h->gamma, 1, h->count, h->values);
        scale_rows(rows_from(h->in.out, h->rows), h->gamma, -1, h->count, h->values);
        MULTIPLY(q_grad, h->in.out, saved_state(h, h->first), 2 * h->rows, h->keys, h->values, .keep = 0);
        for (int64_t row = 0; row < h->count; row++)
            paths->from_state[row] = row_dot(row_of(h->q, row), row_of(q_grad, row), h->keys) +
                                     row_dot(row_of(h->k, row), row_of(k_grad, row), h->keys);
    } else {
        clear_rows(q_grad, 0, 2 * h->rows);
    }
    if (!is_last_chunk(h)) {
        transpose(h->in.state_transposed, h->in.state, h->keys, h->values);
        for (int64_t row = 0; h->has_state && row < h->values; row++)
            paths->across +=
                row_dot(row_of(saved_state(h, h->first), row), row_of(h->in.state_transposed, row), h->keys);
        paths->across *= whole_decay;
        scale_rows(h->u, h->to_end, 1, h->count, h->values);
        MULTIPLY(k_grad, h->u, h->in.state_transposed, h->rows, h->keys, h->values, .keep = 1);
    }
    if (h->has_state)
        MULTIPLY(h->in.state, h->in.qk, h->in.out, h->keys, h->values, 2 * h->rows, .keep = whole_decay,
                 .transposed = true);
}

/* Writes the gradient of a, and adds those of a_log and dt_bias to `sums`. */
static void decay_grads(const head_task *h, const delta_rule_grad_args *args, decay_paths *paths, double sums[2]) {
    float passing = paths->across;
    for (int64_t row = h->count - 1; row >= 0; row--) {
        const float *p = row_of(h->in.p, row), *p_grad = row_of(h->in.p_grad, row);
        const float *l = row_of(h->in.minus_l, row), *l_grad = row_of(h->in.minus_l_grad, row);
        vec from_earlier = {0};
        for (int64_t i = 0; i < row; i += LANES) { /* `onward` gains the paths to this token */
            const vec onward = vec_load(paths->onward + i, LANES) +
                               vec_load(p + i, LANES) * vec_load(p_grad + i, LANES) +
                               vec_load(l + i, LANES) * vec_load(l_grad + i, LANES);
            vec_store(paths->onward + i, onward, LANES);
            from_earlier += vec_only(onward, MIN(LANES, row - i));
        }
        passing += paths->from_state[row];
        const float log_alpha_grad = passing + vec_sum(from_earlier), a_grad = log_alpha_grad * h->gates[row].slope;
        *ab_grad_at(h, args, row, 0) = a_grad;
        sums[0] += log_alpha_grad * h->gates[row].log_alpha;
        sums[1] += a_grad;
    }
}

/* What dQ and dK get through P and L. */
static void score_grads(const head_task *h) {
    const matrix q_grad = h->in.qk_grad, k_grad = rows_from(q_grad, h->rows);
    decay_triangle(h, h->in.p_grad, 1, 1);
    decay_triangle(h, h->in.minus_l_grad, -1, 0);
    MULTIPLY(q_grad, h->in.p_grad, h->k, h->rows, h->keys, h->rows, 1, false, LOWER_LEFT);
    MULTIPLY(k_grad, h->in.p_grad, h->q, h->rows, h->keys, h->rows, 1, true, UPPER_LEFT);
    MULTIPLY(k_grad, h->in.minus_l_grad, h->k, h->rows, h->keys, h->rows, 1, false, LOWER_LEFT);
    MULTIPLY(k_grad, h->in.minus_l_grad, h->k, h->rows, h->keys, h->rows, 1, true, UPPER_LEFT);
}

/* Through the norm of the queries or of the keys. The first value head of a key head overwrites, and the others add. */
static void write_unit_grads(const head_task *h, const delta_rule_grad_args *args, bool of_keys) {
    const delta_layout *layout = &h->args->shape.layout;
    const head_columns at = delta_columns(layout, h->head);
    const bool adds = h->head % (layout->value_heads / layout->key_heads) > 0;
    const float scale = of_keys ? 1 : query_scale(h);
    const matrix qkv_grad = {args->qkv_grad + (of_keys ? at.key : at.query), delta_qkv_width(layout)};
    for (int64_t row = 0; row < h->count; row++) {
        const float *unit = row_of(h->in.qk, of_keys * h->rows + row);
        const float *grad = row_of(h->in.qk_grad, of_keys * h->rows + row);
        const float along = row_dot(unit, grad, h->keys) / (scale * scale);
        const float factor = scale * h->inverse_norms[of_keys][row];
        float *to = row_of(qkv_grad, h->first + row);
        row_prefetch(row_of(qkv_grad, h->first + MIN(row + 4, h->count - 1)), h->keys);
        LANEWISE(h->keys, {
            const vec own = (vec_load(grad + i, n) - along * vec_load(unit + i, n)) * factor;
            vec_store(to + i, adds ? vec_load(to + i, n) + own : own, n);
        });
    }
}

static void run_head_grad(head_task *h, const delta_rule_grad_args *args, float *head_sums) {
    for (int64_t first = h->record_start; first < h->record_end; first += CHUNK) {
        begin_chunk(h, first, rows_from(h->in.u, first - h->record_start));
        solve_u(h);
        if (is_last_chunk(h))
            break;
        advance_state(h);
        transpose(saved_state(h, first + CHUNK), h->in.state, h->keys, h->values);
    }
    double sums[2] = {0};
    for (int64_t chunk = divide_up(h->record_end - h->record_start, CHUNK) - 1; chunk >= 0; chunk--) {
        if (h->first != h->record_start + chunk * CHUNK) /* the last is still loaded */
            begin_chunk(h, h->record_start + chunk * CHUNK, rows_from(h->in.u, chunk * CHUNK));
        load_queries(h);
        decay_paths paths = {0};
        solve_grad(h, args, &paths);
        state_grads(h, &paths);
        decay_grads(h, args, &paths, sums);
        score_grads(h);
        write_unit_grads(h, args, false);
        write_unit_grads(h, args, true);
    }
    head_sums[0] = (float)sums[0];
    head_sums[1] = (float)sums[1];
}

static void add_record_sums(const delta_rule_grad_args *args, const float *sums, float *gradient) {
    const int64_t heads = args->forward.shape.layout.value_heads;
    for (int64_t head = 0; gradient && head < heads; head++) {
        double sum = 0;
        for (int64_t record = 0; record < args->forward.shape.records; record++)
            sum += sums[2 * (record * heads + head)];
        gradient[head] += (float)(args->factor * sum);
    }
}

/* A task takes all the value heads of a key head, which add to its gradients in order. */
KERNEL(delta_rule_grad) {
    const delta_rule_args *forward = &args->forward;
    const int64_t heads = forward->shape.layout.value_heads, group = heads / forward->shape.layout.key_heads;
    const int64_t tasks = forward->shape.records * forward->shape.layout.key_heads;
    float *sums = forward->workspace;
#pragma omp parallel num_threads(threads_with_room(on, forward, true, tasks))
    {
        head_task h;
        begin_thread(&h, forward, true);
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < tasks; task++) {
            for (int64_t each = task * group; each < (task + 1) * group; each++) {
                begin_head(&h, each / heads, each % heads);
                run_head_grad(&h, args, sums + 2 * each);
            }
        }
    }
    add_record_sums(args, sums, args->a_log_grad);
    add_record_sums(args, sums + 1, args->dt_bias_grad);
}
