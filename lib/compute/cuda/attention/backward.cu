/* Our own attention, backward, in five products. A block owns keys, and the queries of one or more heads pass by. It
 * sums its keys' and values' gradients in registers. Each tile of queries also gets a term from every block whose keys
 * it sees, and those blocks take turns at a sum in floats, so the order of the terms is fixed and memory is linear in
 * the tokens. Where a group of heads is spread over several blocks, those take turns at the keys' sums too.
 *
 * A block draws a ticket for its work when it starts, and waits only for lower tickets. Their blocks have started, so
 * no wait is for ever, in whatever order the GPU starts blocks. */
#include "compute/cuda/attention/tiles.h"

namespace cuda_plugin {

constexpr int MOST_GRAD_WARPS = 8;
constexpr int PIECE_COLUMNS = 32; /* a warp forms 16 queries' gradients in this many columns at a time */

/* What the gradient of a query's softmax needs. */
struct alignas(16) query_facts {
    float log_sum;  /* in powers of two; infinite past the record's end, which makes the weights 0 */
    float expected; /* out . out_grad */
    uint32_t mask_key;
};

struct grad_plan {
    /* In the workspace, which own_gradient_floats (gpu.c) sizes. A tile's turn is counted at its first token. */
    query_facts *facts;           /* [heads, tokens] */
    float *query_sums, *key_sums; /* [heads, tokens, padded] and [kv_heads, 2, tokens, padded] */
    int *tickets;                 /* [slices] */
    int *query_turns, *key_turns; /* [slices, heads, tokens] and [slices, kv_heads, tokens] */
    int slots, heads_together;
    int stages; /* with 2, the next queries arrive during all five products; with 1, during the last */
};

/* Four lanes take one head of one token. */
template <class T, int N> __global__ void query_facts_kernel(const attention_grad_args g, query_facts *facts) {
    const attention_args &a = g.forward;
    const int64_t heads = a.shape.layout.heads, width = a.shape.layout.head_width, run = thread_in_grid() / 4;
    const int64_t token = run / heads, head = run % heads;
    float sum = 0;
    for (int64_t column = lane() % 4 * N; column < (token < a.shape.tokens ? width : 0); column += 4 * N) {
        const pack<N> out = load<T, N>(a.out, run * width + column),
                      grad = load<T, N>(g.out_grad, run * width + column);
        EACH_OF (N)
            sum += out.at[i] * grad.at[i];
    }
    sum = lane_sum<4>(sum);
    const int64_t at = head * a.shape.tokens + token;
    if (token < a.shape.tokens && lane() % 4 == 0)
        facts[at] = {a.log_sum[at] * LOG2_E, sum, dropout_row_key(&a.mask, token, head)};
}

/* ---- Sums that pass from block to block ---- */

/* A warp's 16 rows of such a sum, from `column` on. */
struct running_sum {
    float *start;
    int rows, column; /* the rows that exist */

    template <int COLUMNS> DEVICE fragment<COLUMNS> load(const tiling &t) const {
        fragment<COLUMNS> sums = {};
        EACH_IN_FRAGMENT (COLUMNS)
            if (e % 2 == 0 && holds(t, part, e))
                load_handed_pair(at(t, part, e), sums.at[part][e], sums.at[part][e | 1]);
        return sums;
    }

    template <int COLUMNS> DEVICE void store(const tiling &t, const fragment<COLUMNS> &sums) const {
        EACH_IN_FRAGMENT (COLUMNS)
            if (e % 2 == 0 && holds(t, part, e))
                store_handed_pair(at(t, part, e), sums.at[part][e], sums.at[part][e | 1]);
    }

    DEVICE bool holds(const tiling &t, int part, int e) const {
        return fragment_row(e) < rows && column + 8 * part < t.padded;
    }

    DEVICE float *at(const tiling &t, int part, int e) const {
        return start + fragment_row(e) * t.padded + column + fragment_column(part, e);
    }
};

template <int COLUMNS> DEVICE void add_to(fragment<COLUMNS> &sums, const fragment<COLUMNS> &more) {
    EACH_IN_FRAGMENT (COLUMNS)
        sums.at[part][e] += more.at[part][e];
}

/* A block's place among those that add to one sum. The last stores the result. */
struct turn {
    int *counter;
    int number;
    bool is_last;

    /* A barrier must follow the first and precede the second. They fall to different warps, so their delays overlap. */
    DEVICE void await(const tiling &t) const {
        if (number > 0 && t.leads_team() && threadIdx.x == blockDim.x - 1)
            await_count(counter, number);
    }

    DEVICE void pass_on(const tiling &t) const {
        if (!is_last && t.leads_team() && threadIdx.x == 0)
            publish_count(counter, number + 1);
    }
};

/* ---- One block's work ---- */

template <class T, int SLICE, int QUERIES, bool TEAMS> struct key_block {
    /* 16 rows each of keys, values, queries and their gradients are 129 KiB for the widest heads of floats. */
    static constexpr bool HOLDS_KEYS = !TEAMS || sizeof(T) == 2;
    static constexpr int AT_ONCE = SLICE > 64 ? 2 : 4; /* for load_tile; wide slices leave few registers */
    static constexpr int SCORE_PITCH = QUERIES + 16 / sizeof(T);

    /* In 16 bits they are 65 KiB, so Turing leaves the values where they are. */
    static constexpr __host__ __device__ int held_tiles(bool turing) {
        return !HOLDS_KEYS ? 0 : TEAMS && turing ? 1 : 2;
    }

    /* A tile of one head's queries in shared memory. */
    struct query_tile {
        T *queries, *out_grads;
        query_facts *facts;
    };

    static size_t shared_bytes(const device *on, const tiling &t, int rows, int stages) {
        const size_t elements =
            (held_tiles(is_turing(on)) * rows + 2 * stages * QUERIES) * t.pitch + rows * SCORE_PITCH;
        return elements * sizeof(T) + stages * QUERIES * sizeof(query_facts) +
               (TEAMS ? team_bytes(t.team, rows, QUERIES) : 0);
    }

    const attention_grad_args &g;
    const tiling &t;
    const grad_plan &plan;
    const owned &own;
    const int first_head;
    const head_columns at; /* of that head */

    DEVICE const attention_shape &shape() const { return g.forward.shape; }
    DEVICE int64_t stride() const { return attention_qkv_width(&shape().layout); }
    DEVICE const T *record() const { return reinterpret_cast<const T *>(g.forward.qkv) + own.start * stride(); }
    DEVICE T *grad_at(int position) const {
        return reinterpret_cast<T *>(g.qkv_grad) + (own.start + position) * stride();
    }
    DEVICE T *held(int tiles) const {
        return reinterpret_cast<T *>(dynamic_shared_memory()) + tiles * block_rows() * t.pitch;
    }
    DEVICE T *score_grads() const { return held(held_tiles(on_turing())); } /* [key, query] */
    DEVICE void *team_room() const { return tile(plan.stages).queries; }

    DEVICE bool holds_values() const { return held_tiles(on_turing()) == 2; }

    DEVICE distant_tile<T> distant(int64_t column) const {
        return {record() + own.first * stride() + column, stride(), own.length - own.first};
    }

    DEVICE auto keys() const {
        if constexpr (HOLDS_KEYS)
            return held(0);
        else
            return distant(at.key);
    }

    DEVICE query_tile tile(int stage) const {
        T *first = score_grads() + block_rows() * SCORE_PITCH +
                   stage * QUERIES * (2 * t.pitch + static_cast<int>(sizeof(query_facts) / sizeof(T)));
        return {first, first + QUERIES * t.pitch, reinterpret_cast<query_facts *>(first + 2 * QUERIES * t.pitch)};
    }

    DEVICE void fetch(const query_tile &to, int head, int first) const {
        const int64_t out_stride = shape().layout.heads * t.width;
        load_tile<AT_ONCE>(t, to.queries, record() + attention_query_column(&shape().layout, head), stride(), first,
                           QUERIES, own.length);
        load_tile<AT_ONCE>(t, to.out_grads,
                           reinterpret_cast<const T *>(g.out_grad) + own.start * out_stride + head * t.width,
                           out_stride, first, QUERIES, own.length);
        for (int i = static_cast<int>(threadIdx.x); i < QUERIES && t.leads_team(); i += static_cast<int>(blockDim.x))
            if (first + i < own.length)
                start_copy(to.facts + i, plan.facts + head * shape().tokens + own.start + first + i);
            else
                to.facts[i] = {INFINITY, 0, 0};
    }

    /* Turns the products into the weights after dropout, and those weights' gradients into the scores'. */
    DEVICE void softmax_backward(const query_facts *facts, int head, int first, fragment<QUERIES> &weights,
                                 fragment<QUERIES> &grads) const {
        const attention_layout &layout = shape().layout;
        const dropout_mask &mask = g.forward.mask;
        const bool is_plain = !layout.alibi && layout.score_cap == 0 && mask.rate == 0;
        if (is_plain && t.sees_all(first, QUERIES, own.warp_first, WARP_ROWS, own.length)) {
            const float scale = layout.scale * LOG2_E;
            EACH_IN_FRAGMENT (QUERIES) {
                const query_facts &query = facts[fragment_column(part, e)];
                weights.at[part][e] = power_of_two(weights.at[part][e] * scale - query.log_sum);
                grads.at[part][e] = weights.at[part][e] * (grads.at[part][e] - query.expected);
            }
            return;
        }
        const scoring score(layout, head);
        const float to_tanh = cap_products<T>(layout, weights);
        EACH_IN_FRAGMENT (QUERIES) {
            const int key = own.warp_first + fragment_row(e), column = fragment_column(part, e);
            const query_facts &query = facts[column];
            const float weight =
                power_of_two(score(t, weights.at[part][e], first + column, key, own.length) - query.log_sum);
            const float kept = mask.rate > 0 ? dropout_factor(&mask, query.mask_key, key) : 1;
            const float bent = weights.at[part][e] * to_tanh;
            grads.at[part][e] = weight * (grads.at[part][e] * kept - query.expected) * (1 - bent * bent);
            weights.at[part][e] = weight * kept;
        }
    }

    /* The first four products, for the warp's keys. */
    DEVICE void absorb(const query_tile &in, int head, int first, fragment<SLICE> &key_sums,
                       fragment<SLICE> &value_sums) const {
        fragment<QUERIES> weights = dot_products<QUERIES>(t, keys(), in.queries);
        if constexpr (TEAMS)
            add_up_team(t, weights, team_room());
        fragment<QUERIES> grads = holds_values() ? dot_products<QUERIES>(t, held(1), in.out_grads)
                                                 : dot_products<QUERIES>(t, distant(at.value), in.out_grads);
        if constexpr (TEAMS) {
            __syncthreads();
            add_up_team(t, grads, team_room());
        }
        softmax_backward(in.facts, head, first, weights, grads);
        EACH_IN_FRAGMENT (QUERIES)
            if (e % 2 == 0 && t.leads_team())
                store_pair(score_grads() + (warp_first_row() + fragment_row(e)) * SCORE_PITCH +
                               fragment_column(part, e),
                           grads.at[part][e], grads.at[part][e | 1]);
        mix_rows(t, value_sums, weights, in.out_grads);
        mix_rows(t, key_sums, grads, in.queries);
    }

    /* The fifth, for 16 queries from `row` on: their scores' gradients times the block's first `count` keys. */
    DEVICE fragment<PIECE_COLUMNS> query_product(int row, int column, int count) const {
        fragment<PIECE_COLUMNS> sums = {};
        const T *scores = score_grads() + row;
        if constexpr (std::is_same_v<T, float>) {
            for (int key = 0; key < count; key++)
                EACH_IN_FRAGMENT (PIECE_COLUMNS)
                    if (column + 8 * part < t.padded)
                        sums.at[part][e] += scores[key * SCORE_PITCH + fragment_row(e)] *
                                            element(t, keys(), key, column + fragment_column(part, e));
        } else {
            scores += (lane() % 8 + lane() / 16 * 8) * SCORE_PITCH + lane() / 8 % 2 * 8;
            const T *from = keys() + column + lane() % 16 * t.pitch + lane() / 16 * 8;
#pragma unroll 4
            for (int key = 0; key < count; key += 16) {
                uint32_t a[4], b[4];
                load_matrices<true>(a, scores + key * SCORE_PITCH);
                EACH_OF (PIECE_COLUMNS / 16) {
                    if (column + 16 * i >= t.padded)
                        continue;
                    load_matrices<true>(b, from + key * t.pitch + 16 * i);
                    tensor_product<T>(sums.at[2 * i], a, b[0], b[1]);
                    tensor_product<T>(sums.at[2 * i + 1], a, b[2], b[3]);
                }
            }
        }
        return sums;
    }

    /* Later keys go first. Their block meets no tile later in its own course, so it seldom keeps this one waiting. */
    DEVICE turn query_turn(int head, int first) const {
        const int latest_key = min(first + QUERIES + t.ahead, own.length) - 1,
                  earliest_key = max(first - t.window + 1, 0);
        const int64_t row = blockIdx.z * shape().layout.heads + head;
        return {plan.query_turns + row * shape().tokens + own.start + first, (latest_key - own.first) >> t.row_bits,
                earliest_key >= own.first};
    }

    DEVICE void add_query_grads(const turn &ours, int head, int first, int keys_seen) const {
        constexpr int DOWN = QUERIES / WARP_ROWS, PIECES = DOWN * SLICE / PIECE_COLUMNS;
        for (int piece = warp_first_row() / WARP_ROWS; piece < PIECES; piece += block_rows() / WARP_ROWS) {
            const int row = piece % DOWN * WARP_ROWS, column = t.slice_start + piece / DOWN * PIECE_COLUMNS;
            const running_sum sum = {plan.query_sums + (head * shape().tokens + own.start + first + row) * t.padded,
                                     own.length - first - row, column};
            if (sum.rows <= 0 || column >= t.padded)
                continue;
            /* Asked for first, so that it arrives during the product. */
            const auto earlier = ours.number > 0 ? sum.load<PIECE_COLUMNS>(t) : fragment<PIECE_COLUMNS>{};
            fragment<PIECE_COLUMNS> grads = query_product(row, column, keys_seen);
            add_to(grads, earlier);
            if (ours.is_last)
                store_fragment(t, grad_at(first + row) + attention_query_column(&shape().layout, head), stride(),
                               sum.rows, column, grads, shape().layout.scale, shape().layout.scale);
            else
                sum.store(t, grads);
        }
    }

    DEVICE void add_key_grads(const turn &ours, int64_t table, fragment<SLICE> &grads, int64_t qkv_column,
                              float factor) const {
        const running_sum sum = {plan.key_sums + (table * shape().tokens + own.start + own.warp_first) * t.padded,
                                 own.length - own.warp_first, t.slice_start};
        if (ours.number > 0)
            add_to(grads, sum.load<SLICE>(t));
        if (ours.is_last)
            store_fragment(t, grad_at(own.warp_first) + qkv_column, stride(), sum.rows, sum.column, grads, factor,
                           factor);
        else
            sum.store(t, grads);
    }

    DEVICE void finish_keys(fragment<SLICE> &key_sums, fragment<SLICE> &value_sums) const {
        const attention_layout &layout = shape().layout;
        const int sharing = static_cast<int>(layout.heads) / static_cast<int>(layout.kv_heads);
        const int64_t kv_head = first_head / sharing, row = blockIdx.z * layout.kv_heads + kv_head;
        const turn ours = {plan.key_turns + row * shape().tokens + own.start + own.first,
                           first_head % sharing / plan.heads_together,
                           (first_head + plan.heads_together) % sharing == 0};
        ours.await(t);
        __syncthreads();
        add_key_grads(ours, 2 * kv_head, key_sums, at.key, layout.scale);
        add_key_grads(ours, 2 * kv_head + 1, value_sums, at.value, 1);
        __syncthreads();
        ours.pass_on(t);
    }

    DEVICE void run() const {
        const int first_query = max(own.first - t.ahead, 0) / QUERIES * QUERIES;
        const int end_query = min(own.end() - 1 + t.window, own.length);
        const int end_head = first_head + plan.heads_together;
        if constexpr (HOLDS_KEYS)
            load_tile<AT_ONCE>(t, keys(), record() + at.key, stride(), own.first, block_rows(), own.length);
        if (holds_values())
            load_tile<AT_ONCE>(t, held(1), record() + at.value, stride(), own.first, block_rows(), own.length);
        fetch(tile(0), first_head, first_query);
        await_tiles();
        fragment<SLICE> key_sums = {}, value_sums = {};
        for (int head = first_head, first = first_query, stage = 0; head < end_head;) {
            const bool ends_head = first + QUERIES >= end_query;
            const int next_head = head + ends_head, next_first = ends_head ? first_query : first + QUERIES;
            const int next_stage = plan.stages - 1 - stage;
            const int keys_seen = min(first + QUERIES + t.ahead, own.end()) - own.first;
            if (plan.stages == 2 && next_head < end_head)
                fetch(tile(next_stage), next_head, next_first);
            if (TEAMS || warp_first_row() < keys_seen) /* teams pass barriers in there */
                absorb(tile(stage), head, first, key_sums, value_sums);
            const turn ours = query_turn(head, first);
            ours.await(t);
            __syncthreads();
            if (plan.stages == 1 && next_head < end_head)
                fetch(tile(next_stage), next_head, next_first);
            add_query_grads(ours, head, first, keys_seen);
            await_tiles();
            ours.pass_on(t);
            head = next_head, first = next_first, stage = next_stage;
        }
        finish_keys(key_sums, value_sums);
    }
};

template <class T, int SLICE, int QUERIES, bool TEAMS>
__global__ void __launch_bounds__(MOST_GRAD_WARPS *WARP)
    attention_grad_kernel(const attention_grad_args g, const tiling all, const grad_plan plan) {
    if (on_turing() && std::is_same_v<T, bf16>) /* never launched, and it would spill */
        return;
    __shared__ int ticket;
    const tiling t = all.for_warp<SLICE, TEAMS>();
    if (threadIdx.x == 0 && t.leads_team())
        ticket = atomicAdd(plan.tickets + blockIdx.z, 1);
    __syncthreads();
    __shared__ owned of_warps[MOST_GRAD_WARPS]; /* in registers it would spill, from sm_90 on */
    owned &own = of_warps[(threadIdx.y * blockDim.x + threadIdx.x) / WARP];
    if (lane() == 0)
        own = owned(g.forward, t, plan.slots - 1 - ticket % plan.slots);
    __syncthreads();
    if (own.first >= own.length)
        return;
    const int head = ticket / plan.slots * plan.heads_together;
    key_block<T, SLICE, QUERIES, TEAMS>{g, t, plan, own, head, attention_columns(&g.forward.shape.layout, head)}.run();
}

/* ---- On the host ---- */

/* Short records waste less in blocks of half the size, two of which fill each other's pauses if they fit. */
template <class Block> static int choose_rows(const device *on, const attention_shape &shape, const tiling &t) {
    const size_t room = limits_of(on).shared_bytes;
    const int most = MOST_GRAD_WARPS / t.team * WARP_ROWS;
    const bool halves =
        most > WARP_ROWS && shape.tokens < 512 * shape.records && 2 * Block::shared_bytes(on, t, most / 2, 1) <= room;
    int rows = halves ? most / 2 : most;
    while (rows > WARP_ROWS && (Block::shared_bytes(on, t, rows, 1) > room || rows / 2 >= shape.longest_record))
        rows /= 2;
    return rows;
}

/* Two, unless that leaves room for fewer blocks than the registers do, or copies cannot overlap with products. */
template <class Block> static int choose_stages(const device *on, const tiling &t, int rows) {
    if (is_turing(on))
        return 1;
    const size_t room = limits_of(on).shared_bytes, most_blocks = rows * t.team < MOST_GRAD_WARPS * WARP_ROWS ? 2 : 1;
    return room / Block::shared_bytes(on, t, rows, 2) >=
                   std::min(room / Block::shared_bytes(on, t, rows, 1), most_blocks)
               ? 2
               : 1;
}

/* Heads that share keys save traffic by sharing a block, as long as the longest block stays a small part of what each
 * multiprocessor has to do. Both are counted as the queries that pass a block. */
static int choose_heads_together(const device *on, const attention_shape &shape, int rows) {
    const int64_t sharing = shape.layout.heads / shape.layout.kv_heads;
    const int64_t all = shape.layout.heads * divide_up(shape.tokens, rows) * shape.tokens / shape.records /
                        (shape.layout.bidirectional ? 1 : 2);
    int64_t together =
        std::clamp<int64_t>(all / (4 * shape.longest_record * limits_of(on).multiprocessors), 1, sharing);
    while (sharing % together)
        together--;
    return static_cast<int>(together);
}

/* Cuts up the workspace, and clears its counters. */
static grad_plan place_arrays(const device *on, const attention_args &a, const tiling &t, int64_t slices) {
    const int64_t of_queries = a.shape.layout.heads * a.shape.tokens,
                  of_keys = a.shape.layout.kv_heads * a.shape.tokens;
    grad_plan plan = {};
    plan.facts = reinterpret_cast<query_facts *>(a.workspace);
    plan.query_sums = reinterpret_cast<float *>(plan.facts + of_queries);
    plan.key_sums = plan.query_sums + of_queries * t.padded;
    plan.tickets = reinterpret_cast<int *>(plan.key_sums + 2 * of_keys * t.padded);
    plan.query_turns = plan.tickets + slices;
    plan.key_turns = plan.query_turns + slices * of_queries;
    const int *end = plan.key_turns + slices * of_keys;
    CHECK(reinterpret_cast<const float *>(end) <= a.workspace + a.workspace_floats);
    CUDA(cudaMemsetAsync(plan.tickets, 0, static_cast<size_t>(end - plan.tickets) * sizeof(int), main_stream(on)));
    return plan;
}

static void gather_facts(const device *on, const attention_grad_args &g, query_facts *facts) {
    const attention_shape &shape = g.forward.shape;
    with_access(on->activation_type, {{shape.layout.head_width}, {g.forward.out, g.out_grad}}, [&](auto chosen) {
        using A = decltype(chosen);
        launch(on, query_facts_kernel<typename A::T, A::N>,
               {blocks_for(4 * shape.tokens * shape.layout.heads, 256), 256}, g, facts);
    });
}

void tiled_attention_grad(device *on, const attention_grad_args *args) {
    const attention_args &a = args->forward;
    with_variant(on, a.shape.layout, [&](auto chosen) {
        using V = decltype(chosen);
        using T = typename V::T;
        constexpr int SLICE = V::SLICE, QUERIES = sizeof(T) == 4 || V::TEAMS ? 16 : SLICE == 64 ? 64 : 32;
        using Block = key_block<T, SLICE, QUERIES, V::TEAMS>;
        tiling t = tiling_for<V>(a.shape, {a.qkv, args->out_grad, args->qkv_grad});
        const int rows = choose_rows<Block>(on, a.shape, t);
        extents size = block_for_each_slot(a.shape, t, rows, SLICE);
        grad_plan plan = place_arrays(on, a, t, size.grid.z);
        plan.slots = static_cast<int>(size.grid.x);
        plan.heads_together = choose_heads_together(on, a.shape, rows);
        plan.stages = choose_stages<Block>(on, t, rows);
        size.grid.x *= blocks_for(a.shape.layout.heads, plan.heads_together);
        size.shared_bytes = Block::shared_bytes(on, t, rows, plan.stages);
        gather_facts(on, *args, plan.facts);
        launch(on, attention_grad_kernel<T, SLICE, QUERIES, V::TEAMS>, size, *args, t, plan);
    });
}

} // namespace cuda_plugin
