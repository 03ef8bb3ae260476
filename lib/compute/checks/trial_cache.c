/* How the kernels of generation are tried. */
#include "base/random.h"
#include "compute/checks/shorthands.h"

enum { MOST_RECORDS = 5, MOST_NEW = 37, MOST_PAGES = 11 };

typedef struct {
    resumed_records of;
    int32_t lengths[MOST_RECORDS]; /* with the earlier tokens */
    int32_t starts[MOST_RECORDS];
} made_records;

/* Lone tokens among pieces of prompts, which start at 0, at a page's edges, or far in. */
static made_records make_records(trial *t, int32_t most_new) {
    static const int32_t starts[] = {300, 0, 31, 1, 32, 130, 0, 63, 97}, counts[] = {1, MOST_NEW, 1, 2, 7, 1, 18};
    made_records made = {.of = {.records = t->seed % 4 == 3 ? 1 : 2 + pick(t, 30, MOST_RECORDS - 1)}};
    int32_t offsets[MOST_RECORDS + 1] = {0}, positions[MOST_RECORDS * MOST_NEW];
    for (int64_t record = 0; record < made.of.records; record++) {
        const int32_t start = made.starts[record] = starts[(t->seed + (uint64_t)record) % COUNT(starts)];
        made.lengths[record] = start + MIN(most_new, counts[(t->seed + (uint64_t)record) % COUNT(counts)]);
        for (int32_t position = start; position < made.lengths[record]; position++)
            positions[made.of.tokens++] = position;
        offsets[record + 1] = (int32_t)made.of.tokens;
        made.of.longest_record = MAX(made.of.longest_record, made.lengths[record]);
    }
    made.of.offsets = trial_copy(t, AS_BITS, made.of.records + 1, offsets);
    made.of.positions = trial_copy(t, AS_BITS, made.of.tokens, positions);
    return made;
}

static attention_layout make_layout(const trial *t) {
    static const int64_t widths[] = {64, 20, 128, 3, 16, 48, 8, 512, 33, 6, 160}, windows[] = {0, 0, 5, 0, 70, 1, 33};
    attention_layout layout = {.head_width = widths[t->seed % COUNT(widths)],
                               .window = windows[t->seed % COUNT(windows)]};
    layout.kv_heads = layout.head_width > 64 ? 1 : 1 + pick(t, 0, 2);
    layout.heads = layout.kv_heads * (t->seed % 4 == 2 ? 1 : 1 + pick(t, 1, layout.head_width > 20 ? 3 : 9));
    layout.scale = 0.9F / sqrtf((float)layout.head_width);
    layout.score_cap = t->seed % 3 == 1 ? 1.5F : 0;
    layout.alibi = t->seed % 5 == 2;
    layout.heads_before = (int32_t)pick(t, 5, 4);
    layout.interleaved = t->seed % 4 == 2;
    return layout;
}

/* A record's pages lie in no order, and it lacks those before its window. */
static paged_tokens make_paged(trial *t) {
    paged_tokens in = {.layout = make_layout(t)};
    const made_records made = make_records(t, in.layout.head_width > 64 ? 3 : MOST_NEW);
    int32_t table[MOST_RECORDS * MOST_PAGES], pages = 0;
    for (int64_t at = 0; at < made.of.records * MOST_PAGES; at++) {
        const int64_t record = at / MOST_PAGES, first = at % MOST_PAGES * PAGE_TOKENS;
        const bool is_seen =
            first < made.lengths[record] && first + PAGE_TOKENS > attention_first_key(&in.layout, made.starts[record]);
        table[at] = is_seen ? pages++ : INT32_MIN;
    }
    for (int64_t at = 0; at < made.of.records * MOST_PAGES; at++)
        table[at] = table[at] < 0 ? table[at] : (int32_t)random_permute(t->seed, table[at], pages);
    in.of = made.of;
    in.qkv_stride = attention_qkv_width(&in.layout);
    in.qkv = input(t, in.of.tokens * in.qkv_stride);
    in.pages = (kv_pages){.stride = page_elements(&in.layout) + 8, .table_stride = MOST_PAGES};
    in.pages.first = input(t, pages * in.pages.stride);
    in.pages.table = trial_copy(t, AS_BITS, in.of.records * MOST_PAGES, table);
    return in;
}

void try_store_pages(trial *t) {
    const paged_tokens args = make_paged(t);
    t->exact = true;
    t->on->kernels.store_pages(t->on, &args);
}

void try_paged_attention(trial *t) {
    paged_attention_args args = {.in = make_paged(t)};
    const attention_layout *layout = &args.in.layout;
    args.sinks = t->seed % 3 ? NULL : floats(t, layout->heads);
    args.out = output(t, args.in.of.tokens * layout->heads * layout->head_width);
    args.workspace =
        scratch(t, MAX(t->on->settings.threads, 1) * paged_workspace_floats(layout, args.in.of.longest_record));
    t->on->kernels.paged_attention(t->on, &args);
}

/* One slot stays unused. */
static record_states make_states(trial *t, int64_t records, int64_t floats_each) {
    int32_t slots[MOST_RECORDS];
    for (int64_t record = 0; record < records; record++)
        slots[record] = (int32_t)random_permute(t->seed, record, records + 1);
    record_states states = {.stride = floats_each + 3};
    states.first = floats(t, (records + 1) * states.stride);
    states.slots = trial_copy(t, AS_BITS, records, slots);
    return states;
}

void try_resume_convolution(trial *t) {
    resume_convolution_args args = {.records = make_records(t, MOST_NEW).of};
    const int64_t rows = args.records.tokens, channels = t->b, taps = 1 + (int64_t)(t->seed + 3) % MOST_TAPS;
    const activation *x = input(t, rows * 3 * channels);
    args.of =
        (causal_convolution){rows, channels, taps, 3 * channels, args.records.positions, x, .silu = pick(t, 0, 2)};
    if (t->seed % 2) {
        args.of.in_gate = activation_at(t->on, x, channels);
        args.of.out_gate = activation_at(t->on, x, 2 * channels);
    }
    args.of.weight_type = (dtype)pick(t, 1, DTYPE_F16 + 1);
    args.of.weight = trial_random(t, (trial_storage)args.of.weight_type, channels * taps, 0.5F);
    args.of.bias = pick(t, 2, 2) ? floats(t, channels) : NULL;
    args.states = make_states(t, args.records.records, (taps - 1) * channels);
    args.out = output(t, rows * channels);
    t->on->kernels.resume_convolution(t->on, &args);
}

void try_resume_delta_rule(trial *t) {
    static const int64_t key_widths[] = {16, 3, 8, 20, 33, 6, 72}, value_widths[] = {8, 40, 1, 16, 7, 136};
    const int64_t key_heads = 1 + pick(t, 0, 2);
    resume_delta_rule_args args = {make_records(t, 7).of,
                                   .layout = {key_heads, key_heads * (1 + pick(t, 1, 2)),
                                              t->seed ? key_widths[t->seed % COUNT(key_widths)] : 128,
                                              t->seed ? value_widths[t->seed % COUNT(value_widths)] : 128}};
    const int64_t heads = args.layout.value_heads;
    args.qkv = input(t, args.of.tokens * delta_qkv_width(&args.layout));
    args.ab = trial_random(t, AS_ACTIVATION, args.of.tokens * 2 * heads, t->seed % 5 == 4 ? 60 : 1.5F);
    args.a_log = floats(t, heads);
    args.dt_bias = floats(t, heads);
    args.states = make_states(t, args.of.records, delta_state_floats(&args.layout));
    args.out = output(t, args.of.tokens * heads * args.layout.value_width);
    t->on->kernels.resume_delta_rule(t->on, &args);
}
