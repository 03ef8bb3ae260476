/* A page is laid out as attention.c packs keys and values, so nothing is packed here. A strip of queries that share a
 * key-value head passes over its pages twice, for the scores and for the values, and each page is fetched while the one
 * before it is multiplied. Every sum has the terms and the order that it has in attention.c. */
#include "compute/cpu/cpu.h"
#include "compute/cpu/tile.h"

static void store_head(const paged_tokens *in, int64_t record, int64_t head) {
    const int64_t width = in->layout.head_width;
    const head_columns at = attention_columns(&in->layout, head * (in->layout.heads / in->layout.kv_heads));
    for (int64_t token = in->of.offsets[record]; token < in->of.offsets[record + 1]; token++) {
        const int64_t position = in->of.positions[token], place = position % PAGE_TOKENS;
        const float *row = in->qkv + token * in->qkv_stride;
        float *keys = in->pages.first + page_keys_at(&in->pages, width, record, position / PAGE_TOKENS, head);
        for (int64_t i = 0; i < width; i++)
            keys[i * PAGE_TOKENS + place] = row[at.key + i];
        memcpy(keys + (PAGE_TOKENS + place) * width, row + at.value, (size_t)width * sizeof *row);
    }
}

/* Each element of a key goes to a line of its own. */
static int storing_threads(const device *on, const paged_tokens *in) {
    return threads_for(on, in->of.tokens * in->layout.kv_heads * in->layout.head_width * LINE_FLOATS);
}

KERNEL(store_pages) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(storing_threads(on, args))
    for (int64_t record = 0; record < args->of.records; record++)
        for (int64_t head = 0; head < args->layout.kv_heads; head++)
            store_head(args, record, head);
}

typedef struct {
    const paged_attention_args *args;
    int64_t record, kv_head, rows, width, score_stride;
    int64_t tokens[PAGED_STRIP], heads[PAGED_STRIP];
    int64_t from[PAGED_STRIP], to[PAGED_STRIP]; /* the keys that each query sees; neither ever falls */
    float *scores, *queries, *mixed;
} strip;

static const float *page_of(const strip *s, int64_t page, bool values) {
    const kv_pages *pages = &s->args->in.pages;
    return pages->first + page_keys_at(pages, s->width, s->record, page, s->kv_head) + values * PAGE_TOKENS * s->width;
}

/* out[rows, TILE_COLUMNS] = a[rows, depth] b[depth, TILE_COLUMNS], added to what `out` holds if it `continues`. */
typedef struct {
    const float *a, *b;
    float *out;
    int64_t a_stride, b_stride, out_stride, depth;
    bool continues;
    const float *next; /* laid out as b, and fetched meanwhile */
} tile_job;

INLINE void multiply_tile(const tile_job *job, int64_t rows, int64_t columns) {
    const int64_t left = MIN(columns, LANES), right = columns - left;
    const float *a = job->a, *b = job->b, *next = job->next;
    tile t;
    EACH_TILE_ROW {
        const bool loads = job->continues && row < rows;
        t.sums[row][0] = loads ? vec_load(job->out + row * job->out_stride, left) : vec_of(0);
        t.sums[row][1] = loads ? vec_load(job->out + row * job->out_stride + left, right) : vec_of(0);
    }
    for (int64_t p = 0; p < job->depth; p++, b += job->b_stride, next += job->b_stride) {
        const vec first = vec_load(b, left), second = vec_load(b + left, right);
        for (int64_t at = 0; at < TILE_COLUMNS; at += LINE_FLOATS)
            __builtin_prefetch(next + at, 0, 2);
        EACH_TILE_ROW {
            const vec factor = vec_of(row < rows ? a[row * job->a_stride + p] : 0);
            t.sums[row][0] = vec_fma(factor, first, t.sums[row][0]);
            t.sums[row][1] = vec_fma(factor, second, t.sums[row][1]);
        }
    }
    EACH_TILE_ROW {
        if (row < rows) {
            vec_store(job->out + row * job->out_stride, t.sums[row][0], left);
            vec_store(job->out + row * job->out_stride + left, t.sums[row][1], right);
        }
    }
}

static void multiply(const tile_job *job, int64_t rows, int64_t columns) {
    if (columns < TILE_COLUMNS)
        multiply_tile(job, rows, columns);
    else if (rows == 1)
        multiply_tile(job, 1, TILE_COLUMNS);
    else if (rows == 2)
        multiply_tile(job, 2, TILE_COLUMNS);
    else if (rows == 3)
        multiply_tile(job, 3, TILE_COLUMNS);
    else if (rows == 4)
        multiply_tile(job, 4, TILE_COLUMNS);
    else if (rows == 5)
        multiply_tile(job, 5, TILE_COLUMNS);
    else
        multiply_tile(job, TILE_ROWS, TILE_COLUMNS);
}

/* A page's unwritten keys give scores too, which nothing reads. */
static void score_page(const strip *s, int64_t page, const float *next) {
    const float *keys = page_of(s, page, false);
    for (int64_t row = 0; row < s->rows; row += TILE_ROWS) {
        const int64_t rows = MIN(TILE_ROWS, s->rows - row);
        for (int64_t at = 0, key = page * PAGE_TOKENS; at < PAGE_TOKENS; at += TILE_COLUMNS, key += TILE_COLUMNS)
            if (key < s->to[row + rows - 1] && key + TILE_COLUMNS > s->from[row])
                multiply(&(tile_job){s->queries + row * s->width, keys + at, s->scores + row * s->score_stride + key,
                                     s->width, PAGE_TOKENS, s->score_stride, s->width, false, next + at},
                         rows, TILE_COLUMNS);
    }
}

static void mix_page(const strip *s, int64_t page, const float *next) {
    const float *values = page_of(s, page, true);
    for (int64_t row = 0; row < s->rows; row += TILE_ROWS) {
        const int64_t rows = MIN(TILE_ROWS, s->rows - row), from = MAX(page * PAGE_TOKENS, s->from[row]);
        const int64_t count = MIN((page + 1) * PAGE_TOKENS, s->to[row + rows - 1]) - from;
        for (int64_t column = 0; count > 0 && column < s->width; column += TILE_COLUMNS)
            multiply(&(tile_job){s->scores + row * s->score_stride + from,
                                 values + from % PAGE_TOKENS * s->width + column, s->mixed + row * s->width + column,
                                 s->score_stride, s->width, s->width, count, from > s->from[row], next + column},
                     rows, MIN(TILE_COLUMNS, s->width - column));
    }
}

/* Turns a query's scores into weights, with zeros where only others of its tile see a key. Returns their sum. */
static float take_softmax(const strip *s, int64_t row) {
    const attention_layout *layout = &s->args->in.layout;
    const int64_t from = s->from[row], to = s->to[row], count = round_up(to - from, LANES), top = row - row % TILE_ROWS;
    const float cap = layout->score_cap, slope = attention_slope(layout, s->heads[row]);
    const float *sink = s->args->sinks ? s->args->sinks + s->heads[row] : NULL;
    float *scores = s->scores + row * s->score_stride;
    for (int64_t key = from; cap > 0 && key < to; key += LANES)
        vec_store(scores + key, cap * vec_tanh(vec_load(scores + key, LANES) * (1 / cap)), LANES);
    for (int64_t key = from; slope != 0 && key < to; key += LANES) {
        const vec distances = __builtin_convertvector(vec_lane_numbers() + (int32_t)(key - (to - 1)), vec);
        vec_store(scores + key, vec_fma(distances, vec_of(slope), vec_load(scores + key, LANES)), LANES);
    }
    vec_store(scores + to, vec_of(-INFINITY), LANES);
    float highest = row_highest(scores + from, count);
    if (sink)
        highest = MAX(highest, *sink);
    const float sum = row_exp(scores + from, highest, count);
    memset(scores + s->from[top], 0, (size_t)(from - s->from[top]) * sizeof *scores);
    memset(scores + to, 0, TILE_ROWS * sizeof *scores);
    return sink ? sum + expf(*sink - highest) : sum;
}

static void attend(const paged_attention_args *args, query_strip part, int64_t kv_head, float *workspace) {
    const paged_tokens *in = &args->in;
    const int64_t group = in->layout.heads / in->layout.kv_heads, width = in->layout.head_width;
    CHECK(part.count > 0);
    strip s; /* too large to clear for each lone token */
    s.args = args, s.record = part.record, s.kv_head = kv_head, s.rows = part.count, s.width = width;
    s.score_stride = paged_score_stride(in->of.longest_record);
    s.queries = workspace, s.mixed = s.queries + PAGED_STRIP * width, s.scores = s.mixed + PAGED_STRIP * width;
    for (int64_t row = 0; row < s.rows; row++) {
        s.tokens[row] = in->of.offsets[s.record] + (part.first + row) / group;
        s.heads[row] = kv_head * group + (part.first + row) % group;
        s.to[row] = in->of.positions[s.tokens[row]] + 1;
        s.from[row] = attention_first_key(&in->layout, s.to[row] - 1);
        row_scale(s.queries + row * width,
                  in->qkv + s.tokens[row] * in->qkv_stride + attention_query_column(&in->layout, s.heads[row]),
                  in->layout.scale, width);
    }
    const int64_t first = s.from[0] / PAGE_TOKENS, last = (s.to[s.rows - 1] - 1) / PAGE_TOKENS;
    for (int64_t page = first; page <= last; page++)
        score_page(&s, page, page < last ? page_of(&s, page + 1, false) : page_of(&s, first, true));
    float sums[PAGED_STRIP];
    for (int64_t row = 0; row < s.rows; row++)
        sums[row] = take_softmax(&s, row);
    for (int64_t page = first; page <= last; page++)
        mix_page(&s, page, page_of(&s, MIN(page + 1, last), true));
    for (int64_t row = 0; row < s.rows; row++)
        row_scale(args->out + (s.tokens[row] * in->layout.heads + s.heads[row]) * width, s.mixed + row * width,
                  1 / sums[row], width);
}

KERNEL(paged_attention) {
    const resumed_records *of = &args->in.of;
    const attention_layout *layout = &args->in.layout;
    const int64_t group = layout->heads / layout->kv_heads;
    const int threads = threads_for(on, of->tokens * of->longest_record * layout->heads * layout->head_width);
    /* A lone token's heads are dealt out, if there are more threads than key-value heads. */
    const int64_t size = MIN(PAGED_STRIP, divide_up(of->tokens * group, MAX(threads / layout->kv_heads, 1)));
    const int64_t slots = query_strip_slots(of, group, size);
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (int64_t kv_head = 0; kv_head < layout->kv_heads; kv_head++) {
        for (int64_t slot = 0; slot < slots; slot++) {
            const query_strip part = query_strip_at(of, group, size, slots - 1 - slot); /* the longest come first */
            if (part.count > 0)
                attend(args, part, kv_head,
                       args->workspace + omp_get_thread_num() * paged_workspace_floats(layout, of->longest_record));
        }
    }
}
