/* How attention is cut into tasks, and the scratch space of each. For attention.c.
 *
 * A task is one head of one record. Heads that would leave threads idle are cut into parts, each with some of the
 * queries. In the gradient, the keys and values are then in parts of their own, which work the scores out again, so
 * that every sum keeps its order. */
#pragma once

#include "compute/cpu/cpu.h"
#include "compute/cpu/tile.h"

/* A whole number of tiles in both directions. */
enum { STRIP = TILE_COLUMNS > 16 ? 96 : 48 };

/* A thread's scratch space. Keys and values are packed "across" (a panel holds some tokens' whole vectors, for dot
 * products) or "along" (a panel holds some columns of every token, for weighted sums). */
typedef struct {
    int64_t width, padded_width; /* of a head */
    int64_t tokens;              /* room, padded */
    int64_t score_stride;
    float *keys_across, *values_along, *queries, *scores, *mixed;
    /* for the gradient */
    float *keys_along, *values_across, *out_grads, *score_grads, *queries_along, *out_grads_along;
    float *key_grads, *value_grads;
    int64_t floats;
} scratch;

static inline float *carve(scratch *s, float *base, int64_t floats) {
    float *part = base ? base + s->floats : NULL;
    s->floats += round_up(floats, TILE_COLUMNS);
    return part;
}

static inline scratch scratch_at(float *base, const attention_shape *shape, int64_t length, bool gradient) {
    const int64_t width = shape->layout.head_width;
    scratch s = {width, round_up(width, TILE_COLUMNS), .tokens = round_up(length, STRIP)};
    s.score_stride = s.tokens + TILE_COLUMNS;
    int64_t whole = s.tokens * s.padded_width, strip = STRIP * s.padded_width;
    s.keys_across = carve(&s, base, whole);
    s.queries = carve(&s, base, strip);
    s.mixed = carve(&s, base, strip);
    s.scores = carve(&s, base, STRIP * s.score_stride);
    if (!gradient) {
        s.values_along = carve(&s, base, whole);
        return s;
    }
    s.keys_along = carve(&s, base, whole);
    s.values_across = carve(&s, base, whole);
    s.key_grads = carve(&s, base, whole);
    s.value_grads = carve(&s, base, whole);
    s.out_grads = carve(&s, base, strip);
    s.queries_along = carve(&s, base, strip);
    s.out_grads_along = carve(&s, base, strip);
    s.score_grads = carve(&s, base, STRIP * s.score_stride);
    return s;
}

static inline int64_t thread_floats(const attention_shape *shape, bool gradient) {
    return scratch_at(NULL, shape, shape->longest_record, gradient).floats;
}

/* Tokens [from, to) of a record. */
typedef struct {
    int64_t from, to;
} range;

typedef struct {
    const attention_layout *layout;
    const dropout_mask *mask;
    int64_t head, start, length;
    int64_t stride, query_at, key_at, value_at; /* in qkv */
    int64_t out_stride, out_at, log_sum_at;     /* of the record's first token */
    int64_t ahead;                              /* attention_keys_ahead */
    float scale, slope;
    range queries, keys;        /* the pairs to look at */
    bool for_queries, for_keys; /* whose results it gives */
    scratch s;
} task;

static inline task head_task(const attention_args *args, int64_t index, bool gradient) {
    const attention_shape *shape = &args->shape;
    const attention_layout *layout = &shape->layout;
    const int64_t record = index / layout->heads, head = index % layout->heads, start = args->offsets[record];
    const head_columns columns = attention_columns(layout, head);
    task t = {
        layout, &args->mask, head, start, args->offsets[record + 1] - start, .stride = attention_qkv_width(layout)};
    t.query_at = start * t.stride + columns.query;
    t.key_at = start * t.stride + columns.key;
    t.value_at = start * t.stride + columns.value;
    t.out_stride = layout->heads * layout->head_width;
    t.out_at = start * t.out_stride + head * layout->head_width;
    t.log_sum_at = head * shape->tokens + start;
    t.ahead = attention_keys_ahead(layout);
    t.scale = layout->scale;
    t.slope = attention_slope(layout, head);
    t.queries = (range){0, t.length};
    t.keys = (range){0, t.length};
    t.for_queries = t.for_keys = true;
    float *own = args->workspace + omp_get_thread_num() * thread_floats(shape, gradient);
    CHECK(own);
    t.s = scratch_at(own, shape, t.length, gradient);
    return t;
}

/* The first `whole` tasks are heads; each other head is `parts` tasks. */
typedef struct {
    int threads;
    int64_t whole, parts, tasks;
} division;

static inline division divide(const device *on, const attention_shape *shape, bool gradient) {
    const int64_t heads = shape->records * shape->layout.heads, sides = 1 + gradient;
    const int threads = threads_for(on, shape->tokens * shape->layout.heads * shape->layout.head_width * 4);
    const int64_t over = heads % threads, strips = divide_up(shape->longest_record, STRIP);
    /* Of a head's time: what each part repeats, and the keys' side of the gradient, which is four products of five. */
    const double repeated = 0.06, side = gradient ? 0.8 : 1;
    int64_t parts = 1;
    double least = 1 + repeated;
    for (int64_t cuts = 1; over && cuts <= MIN(strips, threads); cuts++) {
        const double time = (double)divide_up(over * cuts * sides, threads) * (side / (double)cuts + repeated);
        if (time < least)
            least = time, parts = cuts * sides;
    }
    return (division){threads, heads - over, parts, heads - over + over * parts};
}

/* The strip at which part `part` starts, where in causal attention each strip is more work than the one before it. */
static inline int64_t part_strip(const task *t, int64_t strips, int64_t part, int64_t parts) {
    if (t->layout->bidirectional)
        return part_start(strips, part, parts);
    return llround((double)strips * sqrt((double)part / (double)parts));
}

static inline task task_at(const attention_args *args, const division *of, int64_t index, bool gradient) {
    const int64_t cut = index - of->whole;
    if (cut < 0 || of->parts == 1)
        return head_task(args, index, gradient);
    task t = head_task(args, of->whole + cut / of->parts, gradient);
    const int64_t parts = of->parts / (1 + gradient), part = cut % parts, first = t.queries.from;
    const int64_t strips = divide_up(t.length - first, STRIP);
    const int64_t from = part_strip(&t, strips, part, parts), to = part_strip(&t, strips, part + 1, parts);
    t.for_keys = gradient && cut % of->parts < parts;
    t.for_queries = !t.for_keys;
    if (t.for_keys) { /* the first keys are seen most */
        t.keys = (range){MIN((strips - to) * STRIP, t.length), MIN((strips - from) * STRIP, t.length)};
        t.queries.from = from < to ? MAX(t.keys.from - t.ahead, 0) / STRIP * STRIP : t.length;
    } else {
        t.queries = (range){first + from * STRIP, MIN(first + to * STRIP, t.length)};
        t.keys.to = from < to ? MIN(t.queries.to + t.ahead, t.length) : 0;
    }
    return t;
}
