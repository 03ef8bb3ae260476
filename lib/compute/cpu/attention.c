/* A task's keys and values are packed once. Then strips of queries pass over the keys that they can see, so the scores
 * of one strip are all that ever exists, and masked tiles are never computed. */
#include "compute/cpu/attention_task.h"

/* Heads that share keys leave their key and value gradients apart, [tokens, heads, 2, head_width], to be added in
 * order. */
static int64_t shared_floats(const attention_shape *shape) {
    const attention_layout *layout = &shape->layout;
    return layout->heads == layout->kv_heads ? 0 : shape->tokens * layout->heads * 2 * layout->head_width;
}

int64_t NAMED(attention_workspace_floats)(const device *on, const attention_shape *shape, bool gradient) {
    return on->settings.threads * thread_floats(shape, gradient) + (gradient ? shared_floats(shape) : 0);
}

/* The task's keys, or their values. */
static void pack_across(const task *t, float *panels, const float *from) {
    const int64_t first = t->keys.from;
    panels_from_columns(panels + first * t->s.width, (unpacked){from + first * t->stride, t->stride, .type = DTYPE_F32},
                        t->s.width, t->keys.to - first);
}

static void pack_along(const task *t, float *panels, int64_t room, const float *from, int64_t stride, int64_t tokens) {
    panels_from_rows(panels, room * TILE_COLUMNS, (unpacked){from, stride, .type = DTYPE_F32}, tokens, t->s.width);
}

/* Those of the task's keys that any of `rows` queries from `query` on can see. */
static range keys_seen(const task *t, int64_t query, int64_t rows) {
    const int64_t to = MIN(MAX(query + rows + t->ahead, t->keys.from), t->keys.to);
    return (range){MIN(MAX(attention_first_key(t->layout, query), t->keys.from), to), to};
}

/* Copies a strip's rows, scaled, and pads them with zeros to whole tiles. */
static void load_strip(const scratch *s, float *to, const float *from, int64_t stride, int64_t rows, float scale) {
    for (int64_t row = 0; row < rows; row++)
        row_scale(to + row * s->padded_width, from + row * stride, scale, s->width);
    memset(to + rows * s->padded_width, 0,
           (size_t)((round_up(rows, TILE_ROWS) - rows) * s->padded_width) * sizeof(float));
}

/* out[query - first, key] = strip[query - first] . packed[key], for the tiles that hold a visible pair. */
static void dot_products(const task *t, float *out, const float *strip, const float *across, int64_t first,
                         int64_t rows) {
    const scratch *s = &t->s;
    range all = keys_seen(t, first, rows);
    for (int64_t key = all.from / TILE_COLUMNS * TILE_COLUMNS; key < all.to; key += TILE_COLUMNS) {
        for (int64_t row = 0; row < rows; row += TILE_ROWS) {
            range seen = keys_seen(t, first + row, TILE_ROWS);
            if (key >= seen.to || key + TILE_COLUMNS <= seen.from)
                continue;
            tile sums =
                tile_product(strip + row * s->padded_width, s->padded_width, 1, across + key * s->width, s->width);
            tile_store(&sums, out + row * s->score_stride + key, s->score_stride);
        }
    }
}

/* mixed[query - first] = the sum over visible keys of weights[query - first, key] * packed[key]. */
static void mix_keys(const task *t, const float *weights, const float *along, int64_t first, int64_t rows) {
    const scratch *s = &t->s;
    for (int64_t column = 0; column < s->padded_width; column += TILE_COLUMNS) {
        for (int64_t row = 0; row < rows; row += TILE_ROWS) {
            range seen = keys_seen(t, first + row, TILE_ROWS);
            tile sums = tile_product(weights + row * s->score_stride + seen.from, s->score_stride, 1,
                                     along + column * s->tokens + seen.from * TILE_COLUMNS, seen.to - seen.from);
            tile_store(&sums, s->mixed + row * s->padded_width + column, s->padded_width);
        }
    }
}

/* grads[key] += the sum over the strip's queries of weights[query - first, key] * packed[query - first]. */
static void mix_queries(const task *t, float *grads, const float *weights, const float *along, int64_t first,
                        int64_t rows) {
    const scratch *s = &t->s;
    range seen = keys_seen(t, first, rows);
    for (int64_t key = seen.from / TILE_ROWS * TILE_ROWS; key < seen.to; key += TILE_ROWS) {
        int64_t row = MAX(key - t->ahead - first, 0); /* earlier queries do not see these keys */
        for (int64_t column = 0; column < s->padded_width; column += TILE_COLUMNS) {
            tile sums = tile_product(weights + row * s->score_stride + key, 1, s->score_stride,
                                     along + column * STRIP + row * TILE_COLUMNS, rows - row);
            tile_add(&sums, grads + key * s->padded_width + column, s->padded_width);
            tile_store(&sums, grads + key * s->padded_width + column, s->padded_width);
        }
    }
}

/* Zeroes the masked weights that mix_keys and mix_queries read: those within a tile of a query's last key, and those
 * before its window. Rows that only fill a tile keep what they hold, since their results are dropped. */
static void mask_strip(const task *t, float *weights, int64_t first, int64_t rows) {
    int64_t earliest = keys_seen(t, first, 1).from / TILE_ROWS * TILE_ROWS;
    for (int64_t row = 0; row < rows; row++, weights += t->s.score_stride) {
        range seen = keys_seen(t, first + row, 1);
        for (int64_t key = earliest; key < seen.from; key++)
            weights[key] = 0;
        memset(weights + seen.to, 0, TILE_ROWS * sizeof(float));
    }
}

static void cap_scores(const task *t, float *scores, range seen) {
    const float cap = t->layout->score_cap;
    for (int64_t key = seen.from; cap > 0 && key < seen.to; key += LANES)
        vec_store(scores + key, cap * vec_tanh(vec_load(scores + key, LANES) * (1 / cap)), LANES);
}

static vec distance_scores(const task *t, vec scores, int64_t query, int64_t key) {
    const vec distances = __builtin_convertvector(vec_lane_numbers() + (int32_t)(key - query), vec);
    return vec_fma(distances, vec_of(t->slope), scores);
}

static void add_distances(const task *t, float *scores, int64_t query, range seen) {
    for (int64_t key = seen.from; t->slope != 0 && key < seen.to; key += LANES)
        vec_store(scores + key, distance_scores(t, vec_load(scores + key, LANES), query, key), LANES);
}

static void drop_weights(const task *t, float *weights, int64_t query, range seen) {
    const dropout_mask mask = *t->mask;
    const uint32_t row_key = dropout_row_key(&mask, t->start + query, t->head);
    for (int64_t key = seen.from; mask.rate > 0 && key < seen.to; key += LANES)
        vec_store(weights + key, vec_load(weights + key, LANES) * dropout_factors(&mask, row_key, key), LANES);
}

static void attend(const attention_args *args, const task *t) {
    const scratch *s = &t->s;
    pack_across(t, s->keys_across, args->qkv + t->key_at);
    pack_along(t, s->values_along, s->tokens, args->qkv + t->value_at, t->stride, t->keys.to);
    for (int64_t first = t->queries.from; first < t->queries.to; first += STRIP) {
        int64_t rows = MIN(STRIP, t->length - first);
        float inverse_sums[STRIP];
        load_strip(s, s->queries, args->qkv + t->query_at + first * t->stride, t->stride, rows, t->scale);
        dot_products(t, s->scores, s->queries, s->keys_across, first, rows);
        for (int64_t row = 0; row < rows; row++) {
            float *scores = s->scores + row * s->score_stride;
            range seen = keys_seen(t, first + row, 1);
            int64_t count = round_up(seen.to - seen.from, LANES);
            cap_scores(t, scores, seen);
            add_distances(t, scores, first + row, seen);
            vec_store(scores + seen.to, vec_of(-INFINITY), LANES);
            float highest = row_highest(scores + seen.from, count);
            if (args->sinks)
                highest = MAX(highest, args->sinks[t->head]);
            float sum = row_exp(scores + seen.from, highest, count);
            if (args->sinks)
                sum += expf(args->sinks[t->head] - highest);
            drop_weights(t, scores, first + row, seen);
            inverse_sums[row] = 1 / sum;
            args->log_sum[t->log_sum_at + first + row] = highest + logf(sum);
        }
        mask_strip(t, s->scores, first, rows);
        mix_keys(t, s->scores, s->values_along, first, rows);
        for (int64_t row = 0; row < rows; row++)
            row_scale(args->out + (t->out_at + (first + row) * t->out_stride), s->mixed + row * s->padded_width,
                      inverse_sums[row], s->width);
    }
}

KERNEL(attention) {
    const division all = divide(on, &args->shape, false);
#pragma omp parallel for schedule(dynamic) num_threads(all.threads)
    for (int64_t index = 0; index < all.tasks; index++) {
        task t = task_at(args, &all, index, false);
        attend(args, &t);
    }
}

/* What a query's softmax saw as a whole. */
typedef struct {
    float log_sum, expected; /* the second is out . out_grad */
} softmax_totals;

static void row_backward(const task *t, float *scores, float *grads, int64_t query, softmax_totals totals) {
    const range seen = keys_seen(t, query, 1);
    add_distances(t, scores, query, seen);
    for (int64_t key = seen.from; key < seen.to; key += LANES) {
        vec weights = vec_exp(vec_load(scores + key, LANES) - totals.log_sum);
        vec_store(scores + key, weights, LANES);
        vec_store(grads + key, weights * (vec_load(grads + key, LANES) - totals.expected), LANES);
    }
}

static void capped_row_backward(const task *t, float *scores, float *grads, int64_t query, softmax_totals totals) {
    const range seen = keys_seen(t, query, 1);
    const float cap = t->layout->score_cap;
    for (int64_t key = seen.from; key < seen.to; key += LANES) {
        const vec bent = vec_tanh(vec_load(scores + key, LANES) * (1 / cap));
        const vec weights = vec_exp(distance_scores(t, cap * bent, query, key) - totals.log_sum);
        vec_store(scores + key, weights, LANES);
        vec_store(grads + key, weights * (vec_load(grads + key, LANES) - totals.expected) * (1.0F - bent * bent),
                  LANES);
    }
}

/* Turns a strip's scores into weights, and the gradients of its weights into those of its scores. */
static void softmax_backward(const attention_args *args, const task *t, int64_t first, int64_t rows) {
    const scratch *s = &t->s;
    for (int64_t row = 0; row < rows; row++) {
        range seen = keys_seen(t, first + row, 1);
        float *scores = s->scores + row * s->score_stride, *grads = s->score_grads + row * s->score_stride;
        float log_sum = args->log_sum[t->log_sum_at + first + row];
        float expected = row_dot(s->out_grads + row * s->padded_width,
                                 args->out + t->out_at + (first + row) * t->out_stride, s->width);
        drop_weights(t, grads, first + row, seen);
        if (t->layout->score_cap > 0)
            capped_row_backward(t, scores, grads, first + row, (softmax_totals){log_sum, expected});
        else
            row_backward(t, scores, grads, first + row, (softmax_totals){log_sum, expected});
        drop_weights(t, scores, first + row, seen);
    }
    mask_strip(t, s->scores, first, rows);
    mask_strip(t, s->score_grads, first, rows);
}

static void store_query_grads(const attention_grad_args *args, const task *t, int64_t first, int64_t rows) {
    const scratch *s = &t->s;
    mix_keys(t, s->score_grads, s->keys_along, first, rows);
    for (int64_t row = 0; row < rows; row++)
        row_scale(args->qkv_grad + t->query_at + (first + row) * t->stride, s->mixed + row * s->padded_width, t->scale,
                  s->width);
}

static void add_key_grads(const task *t, int64_t first, int64_t rows) {
    const scratch *s = &t->s;
    pack_along(t, s->queries_along, STRIP, s->queries, s->padded_width, rows);
    pack_along(t, s->out_grads_along, STRIP, s->out_grads, s->padded_width, rows);
    mix_queries(t, s->key_grads, s->score_grads, s->queries_along, first, rows);
    mix_queries(t, s->value_grads, s->scores, s->out_grads_along, first, rows);
}

static void attend_grad(const attention_grad_args *args, const task *t) {
    const scratch *s = &t->s;
    const float *qkv = args->forward.qkv;
    pack_across(t, s->keys_across, qkv + t->key_at);
    pack_across(t, s->values_across, qkv + t->value_at);
    if (t->for_queries)
        pack_along(t, s->keys_along, s->tokens, qkv + t->key_at, t->stride, t->keys.to);
    if (t->for_keys) {
        const size_t bytes = (size_t)(round_up(t->keys.to - t->keys.from, TILE_ROWS) * s->padded_width) * sizeof(float);
        memset(s->key_grads + t->keys.from * s->padded_width, 0, bytes);
        memset(s->value_grads + t->keys.from * s->padded_width, 0, bytes);
    }
    for (int64_t first = t->queries.from; first < t->queries.to; first += STRIP) {
        const int64_t rows = MIN(STRIP, t->length - first);
        if (attention_first_key(t->layout, first) >= t->keys.to)
            break;
        load_strip(s, s->queries, qkv + t->query_at + first * t->stride, t->stride, rows, t->scale);
        load_strip(s, s->out_grads, args->out_grad + t->out_at + first * t->out_stride, t->out_stride, rows, 1);
        dot_products(t, s->scores, s->queries, s->keys_across, first, rows);
        dot_products(t, s->score_grads, s->out_grads, s->values_across, first, rows);
        softmax_backward(&args->forward, t, first, rows);
        if (t->for_queries)
            store_query_grads(args, t, first, rows);
        if (t->for_keys)
            add_key_grads(t, first, rows);
    }
}

static void store_key_grads(const task *t, float *keys, float *values, int64_t stride) {
    const scratch *s = &t->s;
    for (int64_t key = t->keys.from; t->for_keys && key < t->keys.to; key++) {
        memcpy(keys + key * stride, s->key_grads + key * s->padded_width, (size_t)s->width * sizeof(float));
        memcpy(values + key * stride, s->value_grads + key * s->padded_width, (size_t)s->width * sizeof(float));
    }
}

static void add_shared_heads(const attention_layout *layout, const float *apart, float *qkv_row) {
    const int64_t width = layout->head_width, sharing = layout->heads / layout->kv_heads;
    for (int64_t head = 0; head < layout->heads; head++) {
        const head_columns columns = attention_columns(layout, head);
        for (int64_t is_value = 0; is_value < 2; is_value++, apart += width) {
            float *sum = qkv_row + (is_value ? columns.value : columns.key);
            if (head % sharing)
                row_add(sum, sum, apart, width);
            else
                memcpy(sum, apart, (size_t)width * sizeof(float));
        }
    }
}

/* A sink is a score whose value is zero. */
static void add_sink_grad(const attention_grad_args *args, int64_t head) {
    const attention_args *forward = &args->forward;
    const int64_t tokens = forward->shape.tokens, width = forward->shape.layout.head_width;
    double sum = 0;
    for (int64_t token = 0; token < tokens; token++) {
        const int64_t at = (token * forward->shape.layout.heads + head) * width;
        sum -= expf(forward->sinks[head] - forward->log_sum[head * tokens + token]) *
               row_dot(args->out_grad + at, forward->out + at, width);
    }
    args->sinks_grad[head] += args->factor * (float)sum;
}

KERNEL(attention_grad) {
    const attention_shape *shape = &args->forward.shape;
    const attention_layout *layout = &shape->layout;
    const int64_t width = layout->head_width, apart_stride = layout->heads * 2 * width;
    float *apart =
        shared_floats(shape) ? args->forward.workspace + on->settings.threads * thread_floats(shape, true) : NULL;
    const division all = divide(on, shape, true);
#pragma omp parallel num_threads(all.threads)
    {
#pragma omp for nowait
        for (int64_t head = 0; head < (args->sinks_grad ? layout->heads : 0); head++)
            add_sink_grad(args, head);
#pragma omp for schedule(dynamic)
        for (int64_t index = 0; index < all.tasks; index++) {
            task t = task_at(&args->forward, &all, index, true);
            attend_grad(args, &t);
            if (apart) {
                float *keys = apart + t.start * apart_stride + t.head * 2 * width;
                store_key_grads(&t, keys, keys + width, apart_stride);
            } else {
                store_key_grads(&t, args->qkv_grad + t.key_at, args->qkv_grad + t.value_at, t.stride);
            }
        }
        if (apart) {
#pragma omp for nowait
            for (int64_t token = 0; token < shape->tokens; token++)
                add_shared_heads(layout, apart + token * apart_stride,
                                 args->qkv_grad + token * attention_qkv_width(layout));
        }
    }
}
