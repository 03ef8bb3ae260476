/* How each kernel is tried. Arrays are made in statements of their own, since their order picks their data. */
#include "base/random.h"
#include "compute/checks/shorthands.h"

/* From `lowest` to `below` - 1. `host` is NULL, or gets a copy. */
static const int32_t *indices(trial *t, int64_t count, int32_t lowest, int64_t below, int32_t *host) {
    int32_t *list = host ? host : NEW_ARRAY(int32_t, count);
    for (int64_t i = 0; i < count; i++)
        list[i] = lowest + (int32_t)pick(t, (uint64_t)i + 100, below - lowest);
    const int32_t *copy = trial_copy(t, AS_BITS, count, list);
    if (!host)
        free(list);
    return copy;
}

/* A type that weights may have on this device, and how to make them. */
static dtype weight_type(const trial *t, uint64_t site) {
    return t->on->settings.precision.matrices == DTYPE_F32 ? (dtype)(pick(t, site, 4) % 3)
                                                           : t->on->settings.precision.matrices;
}

static dropout_mask make_mask(trial *t, int64_t tokens, float rate) {
    return (dropout_mask){rate, 7, (const uint32_t *)indices(t, tokens, 0, INT32_MAX, NULL), (uint32_t)pick(t, 20, 3),
                          (uint32_t)pick(t, 21, 3)};
}

/* All of a table's `rows`, or some in the middle. */
static held_range make_held(const trial *t, int64_t rows) {
    return pick(t, 22, 2) ? (held_range){(int32_t)rows / 3, (int32_t)divide_up(rows, 2)} : (held_range){0};
}

static void try_float_matmul(trial *t) {
    matmul_args args = {
        .m = t->a, .n = t->b, .k = t->c, .factor = pick(t, 4, 2) ? 1 : 0.5F, .float_out = pick(t, 5, 2)};
    const bool b_is_weight = pick(t, 6, 3) > 0;
    const int64_t m = args.m, n = args.n, k = args.k, spare = t->seed % 3 == 1 ? 8 : 1;
    args.a = (matmul_operand){NULL, round_up(MAX(m, k) + 3, spare), pick(t, 0, 2)};
    args.b = (matmul_operand){NULL, round_up(MAX(n, k) + 1, spare), pick(t, 1, 2)};
    args.a.data =
        trial_random(t, AS_ACTIVATION, args.a.transposed ? (k - 1) * args.a.stride + m : (m - 1) * args.a.stride + k,
                     1 / sqrtf((float)k));
    args.b_type = b_is_weight ? weight_type(t, 7) : t->on->activation_type;
    args.b.data = trial_random(t, b_is_weight ? (trial_storage)args.b_type : AS_ACTIVATION,
                               args.b.transposed ? (n - 1) * args.b.stride + k : (k - 1) * args.b.stride + n, 1);
    args.out_stride = n + pick(t, 8, 2) * spare;
    const int64_t adds = pick(t, 2, 3), count = (m - 1) * args.out_stride + n;
    const trial_storage storage = args.float_out ? AS_FLOAT : AS_ACTIVATION;
    args.out = trial_random(t, storage, count, adds == 1 || args.out_stride > n ? 1 : NAN);
    args.addend = adds == 0 ? NULL : adds == 1 ? args.out : trial_random(t, storage, count, 1);
    args.bias = pick(t, 3, 2) ? floats(t, n) : NULL;
    t->on->kernels.matmul(t->on, &args);
}

static void try_matmul(trial *t) {
    (trial_is_of_four_bits(t) ? try_four_bit_matmul : try_float_matmul)(t);
}

static void try_column_sum(trial *t) {
    const activation *x = trial_random(t, AS_ACTIVATION, t->a * t->b, 0.1F);
    LAUNCH(t->on, column_sum, .rows = t->a, .width = t->b, .x = x, .factor = 0.5F, .out = floats(t, t->b));
}

static void try_add(trial *t) {
    const activation *a = input(t, t->a * t->b);
    const activation *b = input(t, t->a * t->b);
    t->exact = true;
    LAUNCH(t->on, add, .count = t->a * t->b, .a = a, .b = b, .out = output(t, t->a * t->b));
}

static void try_multiply(trial *t) {
    const int64_t count = t->a * t->b;
    activation *a = input(t, count);
    const activation *b = pick(t, 0, 2) ? input(t, count) : NULL;
    const float *stored = pick(t, 2, 2) ? trial_random(t, (trial_storage)DTYPE_F32, 1, 1) : NULL;
    const activation *addend = t->seed % 3 == 1 ? input(t, count) : NULL;
    t->exact = !addend; /* a GPU may fuse the sum with the product */
    LAUNCH(t->on, multiply, .count = count, .factor = -0.3F, .addend = addend, .a = a, .b = b, .stored_factor = stored,
           .out = pick(t, 1, 2) ? a : output(t, count));
}

static void try_copy_columns(trial *t) {
    const activation *x = pick(t, 2, 4) ? input(t, t->a * (t->b + 8)) : NULL;
    const int64_t out_stride = t->b + (pick(t, 0, 2) ? 16 : 3);
    t->exact = true;
    LAUNCH(t->on, copy_columns, .rows = t->a, .width = t->b, .stride = t->b + 8, .out_stride = out_stride, .x = x,
           .out = input(t, t->a * out_stride), .accumulate = pick(t, 1, 2));
}

static void try_gather_rows(trial *t) {
    gather_rows_args args = {
        .rows = t->a, .width = t->b, .index = indices(t, t->a, -1, t->c, NULL), .table_type = weight_type(t, 0)};
    args.table = trial_random(t, (trial_storage)args.table_type, t->c * t->b, 1);
    args.addend = pick(t, 1, 2) ? input(t, t->a * t->b) : NULL;
    args.out = args.addend && pick(t, 2, 2) ? (activation *)args.addend : output(t, t->a * t->b);
    args.held = make_held(t, t->c);
    t->exact = true;
    t->on->kernels.gather_rows(t->on, &args);
}

static void try_scatter_rows(trial *t) {
    int32_t *index = NEW_ARRAY(int32_t, 2 * t->a), *order = index + t->a;
    scatter_rows_args args = {.rows = t->a, .width = t->b, .index = indices(t, t->a, -1, t->c, index), .factor = 0.3F};
    row_order(index, t->a, order);
    args.order = trial_copy(t, AS_BITS, t->a, order);
    args.skipped = pick(t, 0, 2) ? index[0] : -1;
    args.x = input(t, t->a * t->b);
    args.table = floats(t, t->c * t->b);
    args.held = make_held(t, t->c);
    t->exact = true;
    t->on->kernels.scatter_rows(t->on, &args);
    free(index);
}

static void try_dropout(trial *t) {
    dropout_args args = {.rows = t->a, .width = t->b, .mask = make_mask(t, t->a, 0.3F)};
    args.x = input(t, t->a * t->b);
    args.addend = pick(t, 0, 2) ? input(t, t->a * t->b) : NULL;
    args.out = pick(t, 1, 2) ? (activation *)args.x : output(t, t->a * t->b);
    t->on->kernels.dropout(t->on, &args);
}

static norm_shape make_norm_shape(const trial *t) {
    const int64_t groups = 1 + pick(t, 0, 3), stride = groups * t->b + 8 * pick(t, 1, 2);
    return (norm_shape){
        t->a, groups, t->b, stride, .centred = t->seed % 3 != 1 && pick(t, 3, 2), .offset = t->seed % 2};
}

/* For one seed in three. The sums are positive, as those of squares are. */
static whole_runs make_whole_runs(trial *t, const norm_shape *shape) {
    const int64_t runs = shape->rows * shape->groups;
    if (t->seed % 3 != 1)
        return (whole_runs){0};
    float *sums = NEW_ARRAY(float, runs);
    for (int64_t run = 0; run < runs; run++)
        sums[run] = (float)(shape->width * (1 + pick(t, (uint64_t)run + 100, 5)));
    const whole_runs whole = {trial_copy(t, AS_FLOAT, runs, sums), 3 * shape->width};
    free(sums);
    return whole;
}

static void try_norm_sums(trial *t) {
    norm_sums_args args = {.shape = make_norm_shape(t)};
    args.x = trial_random(t, AS_ACTIVATION, t->a * args.shape.stride, 1 / sqrtf((float)t->b));
    args.out_grad = t->seed / 2 % 2 ? NULL : input(t, t->a * args.shape.stride);
    args.weight = floats(t, t->b);
    args.out = trial_random(t, AS_FLOAT, t->a * args.shape.groups, NAN);
    t->on->kernels.norm_sums(t->on, &args);
}

static normalize_args run_normalize(trial *t) {
    normalize_args args = {.shape = make_norm_shape(t), .epsilon = 0.1F};
    const int64_t count = t->a * args.shape.stride;
    args.x = input(t, count);
    args.weight = t->seed % 4 == 2 ? NULL : floats(t, t->b);
    args.bias = pick(t, 4, 2) ? floats(t, t->b) : NULL;
    args.addend = pick(t, 6, 2) ? input(t, count) : NULL;
    args.whole = make_whole_runs(t, &args.shape);
    args.out = input(t, count); /* what lies between the runs must stay */
    args.statistics = trial_random(t, AS_FLOAT, 2 * t->a * args.shape.groups, NAN);
    t->on->kernels.normalize(t->on, &args);
    return args;
}

static void try_normalize(trial *t) {
    run_normalize(t);
}

static void try_normalize_grad(trial *t) {
    const normalize_args forward = run_normalize(t);
    normalize_grad_args args = {.shape = forward.shape,
                                .x = forward.x,
                                .weight = forward.weight,
                                .statistics = forward.statistics,
                                .accumulate = pick(t, 2, 2),
                                .factor = 0.5F,
                                .whole = forward.whole};
    args.out_grad = trial_random(t, AS_ACTIVATION, t->a * forward.shape.stride, 0.3F);
    args.x_grad = input(t, t->a * forward.shape.stride);
    args.weight_grad = forward.weight && pick(t, 5, 4) ? floats(t, t->b) : NULL;
    args.workspace = scratch(t, SUM_PARTS * t->b);
    t->on->kernels.normalize_grad(t->on, &args);
}

/* Of records with at most `below` tokens, end to end. The first may have begun in an earlier pass. */
static const int32_t *record_positions(trial *t, int64_t count, int64_t below) {
    int32_t *list = NEW_ARRAY(int32_t, count);
    for (int64_t i = 0, position = pick(t, 30, below), length = below; i < count; i++, position++) {
        if (position == length)
            position = 0, length = 1 + pick(t, (uint64_t)i + 100, below);
        list[i] = (int32_t)position;
    }
    const int32_t *copy = trial_copy(t, AS_BITS, count, list);
    free(list);
    return copy;
}

static void try_rope(trial *t) {
    const int64_t unturned[] = {0, 8, 2}, width = 2 * t->b, head_width = width + unturned[t->seed % 3];
    const int64_t stride = 3 * head_width + 8;
    const int32_t *positions = record_positions(t, t->a, t->c);
    const float *table = floats(t, t->c * width);
    const float *long_table = t->seed % 2 ? floats(t, t->c * width) : NULL;
    LAUNCH(t->on, rope, .rows = t->a, .heads = 3, .head_width = head_width, .width = width, .stride = stride,
           .positions = positions, .table = table, .long_table = long_table, .short_tokens = t->c / 2,
           .reverse = pick(t, 0, 2), .x = input(t, t->a * stride), .lengths = t->seed % 4 == 3 ? positions : NULL);
}

static attention_layout make_layout(const trial *t) {
    static const int64_t widths[] = {64, 16, 256, 128, 20, 512, 3, 160, 80, 64, 6, 96, 301, 64, 20, 6, 16};
    static const int64_t windows[] = {0, 0, 0, 1, 5, 17, 48, 60};
    attention_layout layout = {.kv_heads = 1 + pick(t, 0, 2), .head_width = widths[t->seed % COUNT(widths)]};
    layout.heads = layout.kv_heads * (1 + pick(t, 1, layout.head_width > 64 ? 2 : 3));
    if (t->seed < 2) /* so that a short run covers grouped heads, over ragged and over equal records */
        layout.heads = 4, layout.kv_heads = 2;
    layout.window = t->seed ? windows[pick(t, 3, COUNT(windows))] : 0;
    layout.scale = 0.9F / sqrtf((float)layout.head_width);
    layout.score_cap = t->seed % 4 == 2 || t->seed % 6 == 5 ? 1.5F : 0;
    layout.alibi = t->seed % 5 == 2;
    layout.heads_before = (int32_t)pick(t, 5, 4);
    layout.heads_after = (int32_t)pick(t, 6, 4);
    layout.interleaved = t->seed % 4 == 2 && layout.heads == layout.kv_heads;
    layout.bidirectional = !layout.alibi && (t->seed % 7 == 4 || t->seed % 7 == 6 || t->seed % 9 == 5);
    return layout;
}

static void make_workspace(trial *t, attention_args *args, bool gradient) {
    args->workspace_floats = t->on->kernels.attention_workspace_floats(t->on, &args->shape, gradient);
    args->workspace = scratch(t, args->workspace_floats);
}

/* Three ragged records; or two of one length; or one. */
static attention_args run_attention(trial *t) {
    const attention_layout layout = make_layout(t);
    const int64_t longest = layout.head_width > 160 ? 50 : 150; /* to spare ref's time */
    const int32_t first = t->seed == 1 ? 128 : (int32_t)MIN(t->a, longest),
                  second = (int32_t)MIN(t->b, longest * 2 / 3);
    int32_t offsets[] = {0, first, first + 1, first + 1 + second};
    attention_shape shape = {layout, offsets[3], 3, .longest_record = MAX(first, second)};
    if (t->seed % 4 == 1)
        shape = (attention_shape){shape.layout, offsets[2] = 2 * first, 2, first};
    if (t->seed % 8 == 7)
        shape = (attention_shape){shape.layout, first, 1, first};
    attention_args args = {.shape = shape, .offsets = trial_copy(t, AS_BITS, 4, offsets)};
    args.mask = make_mask(t, shape.tokens, t->seed % 5 == 4 ? 0.25F : 0);
    args.qkv = input(t, shape.tokens * attention_qkv_width(&shape.layout));
    args.sinks = t->seed % 3 ? NULL : floats(t, shape.layout.heads);
    args.out = output(t, shape.tokens * shape.layout.heads * shape.layout.head_width);
    args.log_sum = trial_random(t, AS_FLOAT, shape.tokens * shape.layout.heads, NAN);
    make_workspace(t, &args, false);
    t->on->kernels.attention(t->on, &args);
    return args;
}

static bool takes_heads(trial *t) {
    t->is_beyond_device = t->on->traits.widest_head && make_layout(t).head_width > t->on->traits.widest_head;
    return !t->is_beyond_device;
}

static void try_attention(trial *t) {
    if (takes_heads(t))
        run_attention(t);
}

static void try_attention_grad(trial *t) {
    if (!takes_heads(t))
        return;
    attention_grad_args args = {.forward = run_attention(t)};
    const attention_shape *shape = &args.forward.shape;
    const int64_t count = shape->tokens * shape->layout.heads * shape->layout.head_width;
    /* The devices' own outputs differ in their last bits, which the gradient would magnify. Its formula takes any. */
    args.forward.out = trial_random(t, AS_ACTIVATION, count, 0.3F);
    args.out_grad = input(t, count);
    args.qkv_grad = output(t, shape->tokens * attention_qkv_width(&shape->layout));
    args.factor = 0.5F;
    args.sinks_grad = args.forward.sinks ? floats(t, shape->layout.heads) : NULL;
    make_workspace(t, &args.forward, true);
    t->on->kernels.attention_grad(t->on, &args);
}

/* Whether a kind's second input has an array of its own. */
static bool is_apart(const trial *t, gate_kind kind) {
    return gate_inputs(kind) == 2 && kind != GATE_CLAMPED && t->seed % 2;
}

static const gate_clamp clamp = {.limit = 1.5F, .sharpness = 1.702F};

static void try_gate(trial *t) {
    for (gate_kind kind = 0; kind < GATE_KINDS; kind++) {
        const activation *up = is_apart(t, kind) ? input(t, t->a * t->b) : NULL;
        const activation *x =
            trial_random(t, AS_ACTIVATION, t->a * gate_stride(kind, t->b, up), pick(t, 0, 2) ? 1 : 40);
        LAUNCH(t->on, gate, .kind = kind, .rows = t->a, .width = t->b, .x = x, .out = output(t, t->a * t->b), .up = up,
               .clamp = clamp);
    }
}

static void try_gate_grad(trial *t) {
    for (gate_kind kind = 0; kind < GATE_KINDS; kind++) {
        const activation *up = is_apart(t, kind) ? input(t, t->a * t->b) : NULL;
        const int64_t count = t->a * gate_stride(kind, t->b, up);
        activation *x = trial_random(t, AS_ACTIVATION, count, 3);
        activation *out_grad = input(t, t->a * t->b);
        activation *up_grad = up && pick(t, 1, 2) ? output(t, count) : out_grad;
        LAUNCH(t->on, gate_grad, .kind = kind, .rows = t->a, .width = t->b, .x = x, .out_grad = out_grad,
               .x_grad = pick(t, 0, 2) ? x : output(t, count), .up = up, .up_grad = up ? up_grad : NULL,
               .clamp = clamp);
    }
}

static void try_gate_rows(trial *t) {
    gate_rows_args args = {t->a, t->b, .gates = trial_random(t, AS_ACTIVATION, t->a, 3)};
    args.x = trial_random(t, AS_ACTIVATION, t->a * t->b, 1);
    activation *addend = trial_random(t, AS_ACTIVATION, t->a * t->b, 1);
    args.addend = addend;
    args.out = trial_pick(t, 0, 2) ? addend : trial_random(t, AS_ACTIVATION, t->a * t->b, NAN);
    t->on->kernels.gate_rows(t->on, &args);
}

static void try_gate_rows_grad(trial *t) {
    gate_rows_grad_args args = {t->a, t->b, .gates = trial_random(t, AS_ACTIVATION, t->a, 3)};
    args.x = trial_random(t, AS_ACTIVATION, t->a * t->b, 1);
    args.out_grad = trial_random(t, AS_ACTIVATION, t->a * t->b, 1);
    args.gates_grad = trial_random(t, AS_ACTIVATION, t->a, NAN);
    args.x_grad = trial_random(t, AS_ACTIVATION, t->a * t->b, NAN);
    t->on->kernels.gate_rows_grad(t->on, &args);
}

static void try_soft_cap(trial *t) {
    const int64_t count = t->a * t->b;
    LAUNCH(t->on, soft_cap, .count = count, .cap = 3, .x = trial_random(t, AS_FLOAT, count, t->seed % 2 ? 2 : 200));
}

/* As a float, a rank is too small to be seen. */
static void show_ranks(trial *t, const softmax_statistics *statistics) {
    softmax_statistics *rows = NEW_ARRAY(softmax_statistics, t->a);
    device_read(t->on, rows, statistics, t->a * (int64_t)sizeof *rows);
    for (int64_t r = 0; r < t->a; r++)
        rows[r] = (softmax_statistics){.label_rank = rows[r].label_rank};
    trial_copy(t, AS_BITS, 4 * t->a, rows);
    free(rows);
}

/* Any four seeds in a row have smoothing on and off, each with a whole vocabulary and with a part of one. */
static softmax_sums_args make_logits(trial *t) {
    const int64_t width = t->seed % 5 == 3 ? t->b : t->b * 5; /* a classifier may have very few classes */
    softmax_sums_args args = {.rows = t->a, .width = width, .stride = round_up(width, pick(t, 1, 2) ? 8 : 1)};
    args.first = t->seed / 2 % 2 ? (int32_t)t->b : 0;
    args.whole_width = (int32_t)width + 2 * args.first;
    args.smoothing = t->seed % 2 ? 0.1F : 0;
    args.cap = t->seed % 3 == 2 || t->seed == 3 ? 3 : 0;
    args.ranks_labels = args.first == 0 && args.cap == 0 && pick(t, 2, 3) > 0;
    args.labels = indices(t, t->a, 0, args.whole_width, NULL);
    args.logits = trial_random(t, AS_ACTIVATION, args.rows * args.stride, (float[]){2, 200, 0}[pick(t, 0, 3)]);
    args.statistics = trial_random(t, AS_FLOAT, 4 * t->a, NAN);
    return args;
}

static const float *make_row_weights(trial *t) {
    return t->seed % 3 ? NULL : floats(t, t->a);
}

static softmax_sums_args run_softmax_sums(trial *t) {
    const softmax_sums_args args = make_logits(t);
    t->on->kernels.softmax_sums(t->on, &args);
    show_ranks(t, args.statistics);
    return args;
}

static void try_softmax_sums(trial *t) {
    run_softmax_sums(t);
}

/* With few different maxima, so that parts tie. */
static void try_softmax_merge(trial *t) {
    const int64_t parts = 2 + pick(t, 0, 3), count = parts * t->a;
    const float spread = pick(t, 1, 2) ? 0.7F : 200;
    softmax_statistics *rows = NEW_ARRAY(softmax_statistics, count);
    for (int64_t i = 0; i < count; i++)
        rows[i] = (softmax_statistics){(float)(pick(t, (uint64_t)i + 100, 4) - 2) * spread, 1 + (float)(i % 7),
                                       i / t->a == i % t->a % parts ? -1.5F : 0.25F, 0};
    softmax_merge_args args = {.parts = parts, .rows = t->a, .of_parts = trial_copy(t, AS_BITS, 4 * count, rows)};
    args.out = trial_random(t, AS_FLOAT, 4 * t->a, NAN);
    t->on->kernels.softmax_merge(t->on, &args);
    show_ranks(t, args.out);
    free(rows);
}

static void try_softmax_grad(trial *t) {
    const softmax_sums_args logits = run_softmax_sums(t);
    LAUNCH(t->on, softmax_grad, .of = logits, .scale = 4, .weights = make_row_weights(t));
}

static void try_cross_entropy(trial *t) {
    if (t->seed == 1 || t->seed == 2) /* vocabularies too large for any GPU's shared memory */
        t->a = 2, t->b = 25000 + (int64_t)t->seed;
    const softmax_sums_args logits = make_logits(t);
    LAUNCH(t->on, cross_entropy, .of = logits, .scale = 4, .weights = make_row_weights(t));
    show_ranks(t, logits.statistics);
}

static void try_square_sum(trial *t) {
    double sum = 3, *on_device = trial_copy(t, AS_SCRATCH, 2, &sum);
    LAUNCH(t->on, square_sum, .count = t->a * t->b * 3, .x = floats(t, t->a * t->b * 3), .out = on_device);
    device_read(t->on, &sum, on_device, sizeof sum);
    trial_copy(t, AS_FLOAT, 1, &(float){(float)sum});
}

static update_operands make_operands(trial *t) {
    const dtype matrix_type = t->on->settings.precision.matrices;
    update_operands on = {.count = t->a * t->b, .gradient_scale = 0.37F};
    float *gradient = trial_random(t, AS_FLOAT, on.count, pick(t, 0, 2) ? 1 : 1e-21F); /* whose squares are subnormal */
    on.weights = floats(t, on.count);
    on.gradient = gradient;
    on.cleared = pick(t, 1, 2) ? gradient : trial_random(t, AS_FLOAT, on.count, NAN);
    on.narrowed =
        matrix_type != DTYPE_F32 && pick(t, 4, 4) ? trial_random(t, (trial_storage)matrix_type, on.count, NAN) : NULL;
    t->exact = true;
    return on;
}

static const adamw_factors some_factors = {.decay_factor = 0.999F,
                                           .beta1 = 0.9F,
                                           .rest1 = 0.1F,
                                           .beta2 = 0.95F,
                                           .rest2 = 0.05F,
                                           .step_size = 0.013F,
                                           .root_scale = 1.7F,
                                           .epsilon = 1e-8F};

static void try_adamw(trial *t) {
    update_operands on = make_operands(t);
    float *mean = floats(t, on.count), *variances = NEW_ARRAY(float, on.count);
    for (int64_t i = 0; i < on.count; i++)
        variances[i] = fmaxf((float)random_uniform(t->seed, (uint64_t)i) - 0.5F, 0);
    LAUNCH(t->on, adamw, .on = on, .mean = mean, .variance = trial_copy(t, AS_FLOAT, on.count, variances),
           .by = some_factors);
    free(variances);
}

/* Moments of all decades, in blocks of which some are zeros and some too small to keep. */
static void *dynamic8_moments(trial *t, dtype type, int64_t count) {
    const int64_t block = dtype_block_elements(type), padded = round_up(count, block);
    float *values = NEW_ARRAY(float, padded);
    for (int64_t i = 0; i < count; i++) {
        static const float scales[] = {1, 1e4F, 0, 0x1.1p-100F, 1e-3F};
        const uint64_t bits = random_bits(t->seed + type, (uint64_t)i);
        const float size = ldexpf(1 + (float)(bits % 4096) / 4096, -1 - (int)((bits >> 12) % 26));
        values[i] = (type == DTYPE_DYNAMIC8 && bits >> 63 ? -size : size) * scales[i / block % COUNT(scales)];
    }
    dtype_narrow(type, values, values, padded);
    void *moments = trial_copy(t, AS_BITS, dtype_bytes(type, padded) / (int64_t)sizeof(float), values);
    free(values);
    return moments;
}

static void try_adamw8bit(trial *t) {
    update_operands on = make_operands(t);
    void *mean = dynamic8_moments(t, DTYPE_DYNAMIC8, on.count);
    LAUNCH(t->on, adamw8bit, .on = on, .mean = mean, .variance = dynamic8_moments(t, DTYPE_UDYNAMIC8, on.count),
           .by = some_factors);
}

static void try_sgd(trial *t) {
    update_operands on = make_operands(t);
    LAUNCH(t->on, sgd, .on = on, .velocity = pick(t, 2, 3) ? floats(t, on.count) : NULL, .lr = 0.03F,
           .weight_decay = 0.01F, .momentum = 0.9F, .nesterov = pick(t, 3, 2));
}

static void try_hash_sum(trial *t) {
    int64_t count = t->a * t->b, cut = t->on->settings.threads > 1 ? count / 3 : 0; /* the parts must add up */
    const float *x = floats(t, count);
    uint64_t *sum = trial_copy(t, AS_BITS, 2, &(uint64_t){0});
    const rank_piece pieces[] = {
        {0}, {t->b + 5, 2, .length = t->b}, {count + 20, 2, 1, {{5, t->a}, {t->a + 9, count}}}};
    const rank_piece piece = pieces[pick(t, 0, 3)];
    LAUNCH(t->on, hash_sum, .first = 0, .count = cut, .key = 7, .x = x, .out = sum, .piece = piece);
    LAUNCH(t->on, hash_sum, .first = cut, .count = count - cut, .key = 7, .x = x + cut, .out = sum, .piece = piece);
}

/* A kernel without a try_ function does not compile. */
#define LISTED(name) {#name, try_##name},
const kernel_trial kernel_trials[] = {KERNELS(LISTED){0}};
