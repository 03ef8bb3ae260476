/* Attention over a KV cache in pages. A block takes a strip of queries that share a key-value head, so that it reads
 * their keys and values once, and keeps a running softmax. Where there are too few strips to fill the GPU, the keys are
 * also cut into parts, which a second kernel merges in order. */
#include "compute/cuda/launch.h"

namespace cuda_plugin {

/* A column counts the elements of all key-value heads. */
struct store_pages_op : paged_tokens {
    template <class T, int N> DEVICE void apply(int64_t token, int64_t column) const {
        int64_t record = 0;
        for (int64_t step = 1 << 20; step; step /= 2)
            if (record + step < of.records && of.offsets[record + step] <= token)
                record += step;
        const int64_t width = layout.head_width, head = column / width, first = column % width;
        const int64_t position = of.positions[token], place = position % PAGE_TOKENS, row = token * qkv_stride + first;
        const head_columns at = attention_columns(&layout, head * (layout.heads / layout.kv_heads));
        const int64_t keys = page_keys_at(&pages, width, record, position / PAGE_TOKENS, head);
        const pack<N> key = load<T, N>(qkv, row + at.key);
        EACH_OF (N)
            set_element<T>(pages.first, keys + (first + i) * PAGE_TOKENS + place, key.at[i]);
        store<T, N>(pages.first, keys + (PAGE_TOKENS + place) * width + first, load<T, N>(qkv, row + at.value));
    }
};

KERNEL(store_pages) {
    const int64_t width = args->layout.head_width;
    each_pack(on, on->activation_type, store_pages_op{*args}, args->of.tokens, args->layout.kv_heads * width,
              {{width, args->qkv_stride, args->pages.stride}, {args->qkv, args->pages.first}});
}

/* A round takes a key for each thread. Then a thread sums up to COLUMNS columns of the values. */
constexpr int STRIP = 8, THREADS = 128, COLUMNS = 4, WIDEST = THREADS * COLUMNS;

struct strip_memory {
    stored<float, STRIP> queries[WIDEST], weights[THREADS]; /* scaled, by column; by key */
    float highest[STRIP], sum[STRIP], rescale[STRIP], slope[STRIP];
    int from[STRIP], to[STRIP]; /* the keys that a query sees; none if the strip lacks it */
};

/* A query's number among all [tokens, heads]. */
DEVICE int64_t query_number(const paged_tokens &in, const query_strip &strip, int row) {
    const int64_t group = in.layout.heads / in.layout.kv_heads, own = strip.first + row;
    return (in.of.offsets[strip.record] + own / group) * in.layout.heads + blockIdx.y * group + own % group;
}

/* A sink is the first score of the first part. */
template <class T> DEVICE void begin_strip(const paged_attention_args &a, const query_strip &strip, strip_memory &m) {
    const attention_layout &layout = a.in.layout;
    const int row = static_cast<int>(threadIdx.x % STRIP);
    const bool exists = row < strip.count;
    const int64_t number = query_number(a.in, strip, exists ? row : 0);
    const int64_t token = number / layout.heads, head = number % layout.heads;
    const int64_t query = token * a.in.qkv_stride + attention_query_column(&layout, head);
    for (int64_t column = threadIdx.x / STRIP; column < layout.head_width; column += THREADS / STRIP)
        m.queries[column].at[row] = element<T>(a.in.qkv, query + column) * layout.scale;
    if (threadIdx.x < STRIP) {
        const bool has_sink = a.sinks && blockIdx.z == 0;
        m.from[row] = static_cast<int>(attention_first_key(&layout, a.in.of.positions[token]));
        m.to[row] = exists ? a.in.of.positions[token] + 1 : 0;
        m.slope[row] = attention_slope(&layout, head);
        m.highest[row] = has_sink ? a.sinks[head] : -INFINITY;
        m.sum[row] = has_sink ? 1 : 0;
    }
}

template <class T> DEVICE void score_key(const paged_tokens &in, int64_t record, int key, int end, strip_memory &m) {
    pack<STRIP> scores = {};
    if (key >= m.from[0] && key < end) {
        const int width = static_cast<int>(in.layout.head_width);
        const int64_t at = page_keys_at(&in.pages, width, record, key / PAGE_TOKENS, blockIdx.y) + key % PAGE_TOKENS;
#pragma unroll 4
        for (int column = 0; column < width; column++) {
            const float factor = element<T>(in.pages.first, at + column * PAGE_TOKENS);
            const stored<float, STRIP> queries = m.queries[column];
            EACH_OF (STRIP)
                scores.at[i] += queries.at[i] * factor;
        }
    }
    const float cap = in.layout.score_cap;
    EACH_OF (STRIP) {
        const float capped = cap > 0 ? cap * tanhf(scores.at[i] / cap) : scores.at[i];
        m.weights[threadIdx.x].at[i] =
            key >= m.from[i] && key < m.to[i] ? capped + m.slope[i] * static_cast<float>(key + 1 - m.to[i]) : -INFINITY;
    }
}

/* Turns the round's scores into weights, relative to the highest score so far. */
DEVICE void advance_softmax(strip_memory &m) {
    constexpr int LANES = THREADS / STRIP;
    const unsigned row = threadIdx.x / LANES, first = threadIdx.x % LANES;
    const float before = m.highest[row];
    float highest = before, sum = 0;
    EACH_OF (STRIP)
        highest = fmaxf(highest, m.weights[first + i * LANES].at[row]);
    for (int distance = LANES / 2; distance; distance /= 2)
        highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, distance));
    const float shift = highest == -INFINITY ? 0 : highest;
    EACH_OF (STRIP) {
        float &weight = m.weights[first + i * LANES].at[row];
        weight = expf(weight - shift);
        sum += weight;
    }
    sum = lane_sum<LANES>(sum);
    if (first == 0) {
        m.rescale[row] = expf(before - shift);
        m.sum[row] = m.sum[row] * m.rescale[row] + sum;
        m.highest[row] = highest;
    }
}

/* For the round that starts at the key `first`. */
template <class T>
DEVICE void mix_column(const paged_tokens &in, int64_t record, int first, int end, int column, const strip_memory &m,
                       pack<STRIP> &mixed) {
    const int width = static_cast<int>(in.layout.head_width);
    EACH_OF (STRIP)
        mixed.at[i] *= m.rescale[i];
    for (int page = first; page < first + THREADS && page < end; page += PAGE_TOKENS) {
        const int from = m.from[0] > page ? m.from[0] : page, to = end < page + PAGE_TOKENS ? end : page + PAGE_TOKENS;
        const int64_t values = page_keys_at(&in.pages, width, record, page / PAGE_TOKENS, blockIdx.y) + column;
#pragma unroll 4
        for (int key = from; key < to; key++) {
            const float value = element<T>(in.pages.first, values + (PAGE_TOKENS + key - page) * width);
            const stored<float, STRIP> weights = m.weights[key - first];
            EACH_OF (STRIP)
                mixed.at[i] += weights.at[i] * value;
        }
    }
}

/* With several parts, each leaves [queries, parts, head_width + 2] in `partial`: its sums, its highest score, and the
 * sum of its weights. */
template <class T>
DEVICE void store_column(const paged_attention_args &a, const query_strip &strip, int column, const strip_memory &m,
                         const pack<STRIP> &mixed, float *partial) {
    const int64_t width = a.in.layout.head_width;
    EACH_OF (STRIP) {
        if (i >= strip.count)
            continue;
        const int64_t number = query_number(a.in, strip, i);
        if (gridDim.z == 1) {
            set_element<T>(a.out, number * width + column, mixed.at[i] / m.sum[i]);
            continue;
        }
        float *own = partial + (number * gridDim.z + blockIdx.z) * (width + 2);
        own[column] = mixed.at[i];
        if (column == 0)
            own[width] = m.highest[i], own[width + 1] = m.sum[i];
    }
}

template <class T>
__global__ void __launch_bounds__(THREADS, 3) paged_kernel(const paged_attention_args a, float *partial) {
    __shared__ strip_memory m;
    const query_strip strip = query_strip_at(&a.in.of, a.in.layout.heads / a.in.layout.kv_heads, STRIP, blockIdx.x);
    if (strip.count < 1)
        return;
    begin_strip<T>(a, strip, m);
    __syncthreads();
    const int width = static_cast<int>(a.in.layout.head_width), own = static_cast<int>(threadIdx.x);
    const int start = m.from[0] / PAGE_TOKENS * PAGE_TOKENS, end = m.to[strip.count - 1];
    pack<STRIP> mixed[COLUMNS] = {};
    for (int first = start + static_cast<int>(blockIdx.z) * THREADS; first < end;
         first += static_cast<int>(gridDim.z) * THREADS) {
        score_key<T>(a.in, strip.record, first + own, end, m);
        __syncthreads();
        advance_softmax(m);
        __syncthreads();
        EACH_OF (COLUMNS)
            if (own + i * THREADS < width)
                mix_column<T>(a.in, strip.record, first, end, own + i * THREADS, m, mixed[i]);
        __syncthreads();
    }
    EACH_OF (COLUMNS)
        if (own + i * THREADS < width)
            store_column<T>(a, strip, own + i * THREADS, m, mixed[i], partial);
}

struct merge_parts_op {
    const float *partial;
    int64_t parts, width;
    void *out;

    template <class T, int N> DEVICE void apply(int64_t query, int64_t column) const {
        const float *first = partial + query * parts * (width + 2), *end = first + parts * (width + 2);
        float highest = -INFINITY, sum = 0;
        for (const float *part = first; part < end; part += width + 2)
            highest = fmaxf(highest, part[width]);
        pack<N> mixed = {};
        for (const float *part = first; part < end; part += width + 2) {
            const float share = expf(part[width] - highest);
            sum += share * part[width + 1];
            EACH_OF (N)
                mixed.at[i] += share * part[column + i];
        }
        EACH_OF (N)
            mixed.at[i] /= sum;
        store<T, N>(out, query * width + column, mixed);
    }
};

KERNEL(paged_attention) {
    const resumed_records &of = args->in.of;
    const attention_layout &layout = args->in.layout;
    CHECK(layout.head_width <= WIDEST);
    const int64_t slots = query_strip_slots(&of, layout.heads / layout.kv_heads, STRIP),
                  queries = of.tokens * layout.heads;
    const int64_t seen = layout.window ? std::min(layout.window, of.longest_record) : of.longest_record;
    const int64_t wanted_blocks = 512,
                  part_bytes = queries * (layout.head_width + 2) * static_cast<int64_t>(sizeof(float));
    const int64_t parts = std::max<int64_t>(
        std::min({wanted_blocks / (slots * layout.kv_heads), divide_up(seen, THREADS), SCRATCH_BYTES / part_bytes}), 1);
    with_type(on->activation_type, [&](auto chosen) {
        launch(on, paged_kernel<typename decltype(chosen)::T>,
               {dim3(blocks_for(slots, 1), blocks_for(layout.kv_heads, 1), blocks_for(parts, 1)), THREADS}, *args,
               scratch<float>(on));
    });
    if (parts > 1)
        each_pack(on, on->activation_type, merge_parts_op{scratch<float>(on), parts, layout.head_width, args->out},
                  queries, layout.head_width, {{layout.head_width}, {args->out}});
}

} // namespace cuda_plugin
