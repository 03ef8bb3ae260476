/* How the kernels of a mixture of experts are tried. Arrays are made in statements of their own, since their order
 * picks their data. */
#include "compute/checks/shorthands.h"
#include "formats/quantized/four_bit.h"

/* The sizes alone. Among them are one expert, a choice of all experts, and far more experts than rows. */
static expert_groups pick_shape(const trial *t, int64_t tokens) {
    static const struct {
        int64_t experts, top_k;
    } shapes[] = {{3, 2}, {8, 2}, {1, 1}, {5, 5}, {512, 3}, {7, 1}, {33, 4}};
    const size_t which = t->seed % COUNT(shapes);
    if (t->is_large)
        return (expert_groups){.tokens = 1024, .experts = 128, .top_k = 8};
    return (expert_groups){.tokens = tokens, .experts = shapes[which].experts, .top_k = shapes[which].top_k};
}

/* A token takes experts that follow each other. For some seeds all take the same, so the rest are empty. */
static expert_groups make_groups(trial *t, expert_groups groups) {
    const int64_t rows = expert_rows(&groups), spread = t->seed % 5 == 0 ? 1 : groups.experts;
    int32_t *choices = NEW_ARRAY(int32_t, 4 * rows + groups.experts + 1), *choice_rows = choices + rows,
            *row_choices = choices + 2 * rows, *row_tokens = choices + 3 * rows, *offsets = choices + 4 * rows;
    for (int64_t choice = 0; choice < rows; choice++) {
        const int64_t first = 1 + pick(t, 100 + (uint64_t)(choice / groups.top_k), spread);
        choices[choice] = (int32_t)((first + choice % groups.top_k) % groups.experts);
        offsets[choices[choice] + 1]++;
    }
    for (int64_t e = 0; e < groups.experts; e++)
        offsets[e + 1] += offsets[e];
    row_order(choices, rows, row_choices);
    for (int32_t row = 0; row < rows; row++) {
        choice_rows[row_choices[row]] = row;
        row_tokens[row] = row_choices[row] / (int32_t)groups.top_k;
    }
    groups.choices = trial_copy(t, AS_BITS, rows, choices);
    groups.choice_rows = trial_copy(t, AS_BITS, rows, choice_rows);
    groups.row_choices = trial_copy(t, AS_BITS, rows, row_choices);
    groups.row_tokens = trial_copy(t, AS_BITS, rows, row_tokens);
    groups.offsets = trial_copy(t, AS_BITS, groups.experts + 1, offsets);
    free(choices);
    return groups;
}

static expert_groups usual_groups(trial *t) {
    return make_groups(t, pick_shape(t, t->a));
}

static grouped_operand make_operand(trial *t, const expert_groups *groups, bool by_token, int64_t width,
                                    float deviation) {
    const int64_t rows = by_token ? groups->tokens : expert_rows(groups);
    return (grouped_operand){trial_random(t, AS_ACTIVATION, rows * width, deviation), by_token};
}

/* Few values, so that many are tied, and zeros of either sign. */
static const activation *tied_logits(trial *t, int64_t count, bool with_nan) {
    const float values[] = {0.0F, -0.0F, 1, -2, 1, with_nan ? NAN : 3, with_nan ? -INFINITY : 0.5F};
    float *logits = NEW_ARRAY(float, count);
    for (int64_t i = 0; i < count; i++)
        logits[i] = values[pick(t, 100 + (uint64_t)i, COUNT(values))];
    const activation *copy = trial_copy(t, AS_ACTIVATION, count, logits);
    free(logits);
    return copy;
}

/* Where there is NaN, only the choices are compared. */
static route_args run_route(trial *t, bool with_nan) {
    route_args args = {.groups = pick_shape(t, t->a), .rescales = pick(t, 0, 2)};
    expert_groups *groups = &args.groups;
    if (t->seed % 8 == 5) /* more choices than a warp has lanes */
        groups->experts = 37, groups->top_k = 35;
    const int64_t rows = expert_rows(groups), count = groups->tokens * groups->experts;
    args.logits = with_nan || pick(t, 1, 2) ? tied_logits(t, count, with_nan) : input(t, count);
    args.scales = pick(t, 2, 2) ? floats(t, groups->experts) : NULL;
    t->exact = with_nan;
    args.weights = trial_random(t, with_nan ? AS_SCRATCH : AS_ACTIVATION, rows, NAN);
    groups->choices = trial_random(t, AS_BITS, rows, NAN);
    groups->choice_rows = trial_random(t, AS_BITS, rows, NAN);
    groups->row_choices = trial_random(t, AS_BITS, rows, NAN);
    groups->row_tokens = trial_random(t, AS_BITS, rows, NAN);
    groups->offsets = trial_random(t, AS_BITS, groups->experts + 1, NAN);
    t->on->kernels.route(t->on, &args);
    return args;
}

void try_route(trial *t) {
    run_route(t, t->seed % 4 == 3);
}

void try_route_grad(trial *t) {
    route_grad_args args = {.forward = run_route(t, false), .accumulate = pick(t, 3, 2), .factor = 0.5F};
    const expert_groups *groups = &args.forward.groups;
    args.weights_grad = input(t, expert_rows(groups));
    if (pick(t, 4, 6))
        args.logits_grad = trial_random(t, AS_ACTIVATION, groups->tokens * groups->experts, args.accumulate ? 1 : NAN);
    args.scales_grad = args.forward.scales && pick(t, 5, 4) ? floats(t, groups->experts) : NULL;
    args.workspace = trial_random(t, AS_SCRATCH, expert_rows(groups), NAN);
    t->on->kernels.route_grad(t->on, &args);
}

/* A side of an expert's matrix, which is smaller where there are many of them. Some seeds make both sides whole. */
static int64_t matrix_side(const trial *t, const expert_groups *groups, int64_t size) {
    const int64_t side = 1 + size % (groups->experts > 100 ? 12 : groups->experts > 3 ? 50 : 150);
    return round_up(side, t->seed % 3 == 1 ? 8 + 8 * (int64_t)(t->seed % 2) : 1);
}

/* Seeds 0 and 1 have groups, and matrices, of several blocks. Seed 1's are aligned, as a real model's are, and its sums
 * are long enough that a GPU's asynchronous copies use their buffers again. Some others have the lone token of
 * generation. */
static expert_groups product_groups(trial *t) {
    const int64_t tokens = t->seed == 0 ? 311 : t->seed == 1 ? 560 : t->seed % 12 == 1 ? 1 : t->a % 100;
    return make_groups(t, pick_shape(t, tokens));
}

void try_grouped_matmul(trial *t) {
    grouped_matmul_args args = {.groups = product_groups(t),
                                .b_transposed = pick(t, 0, 2),
                                .b_type = t->on->settings.precision.matrices,
                                .factor = pick(t, 1, 2) ? 1 : 0.5F,
                                .accumulate = pick(t, 2, 2)};
    const expert_groups *groups = &args.groups;
    args.n = t->seed == 0 ? 131 : t->seed == 1 ? 136 : matrix_side(t, groups, t->b);
    args.k = t->seed == 0 ? 263 : t->seed == 1 ? 168 : matrix_side(t, groups, t->c);
    int64_t *stored_width = args.b_transposed ? &args.k : &args.n;
    if (trial_is_of_four_bits(t))
        args.b_type = trial_four_bit_type(t), *stored_width = round_up(*stored_width, FOUR_BIT_RUN);
    args.a = make_operand(t, groups, pick(t, 3, 2), args.k, 1 / sqrtf((float)args.k));
    if (args.b_type == DTYPE_F32)
        args.b_type = (dtype)(pick(t, 4, 4) % 3);
    const int64_t count = groups->experts * args.n * args.k;
    args.b = trial_is_of_four_bits(t) ? trial_four_bit_weights(t, args.b_type, count)
                                      : trial_random(t, (trial_storage)args.b_type, count, 1);
    args.bias = pick(t, 5, 2) ? floats(t, groups->experts * args.n) : NULL;
    args.out = trial_random(t, AS_ACTIVATION, expert_rows(groups) * args.n, args.accumulate ? 1 : NAN);
    t->on->kernels.grouped_matmul(t->on, &args);
}

void try_grouped_weight_grad(trial *t) {
    grouped_weight_grad_args args = {.groups = product_groups(t), .factor = pick(t, 0, 2) ? 1 : 0.5F};
    const expert_groups *groups = &args.groups;
    args.m = t->seed == 0 ? 51 : t->seed == 2 ? 131 : matrix_side(t, groups, t->c);
    args.n = t->seed == 0 ? 533 : t->seed == 1 ? 136 : matrix_side(t, groups, t->b);
    args.a = make_operand(t, groups, pick(t, 1, 2), args.m, 1 / sqrtf((float)groups->tokens));
    args.b = make_operand(t, groups, pick(t, 2, 2), args.n, 1);
    args.out = floats(t, groups->experts * args.m * args.n);
    args.overwrites = pick(t, 3, 3) == 0;
    t->on->kernels.grouped_weight_grad(t->on, &args);
}

void try_grouped_bias_grad(trial *t) {
    grouped_bias_grad_args args = {.groups = usual_groups(t), .factor = 0.5F};
    args.width = matrix_side(t, &args.groups, t->b);
    args.x = make_operand(t, &args.groups, pick(t, 0, 2), args.width, 0.1F);
    args.weights = pick(t, 1, 2) ? input(t, expert_rows(&args.groups)) : NULL;
    args.out = floats(t, args.groups.experts * args.width);
    t->on->kernels.grouped_bias_grad(t->on, &args);
}

void try_combine(trial *t) {
    combine_args args = {.groups = usual_groups(t), .width = t->b};
    args.x = input(t, expert_rows(&args.groups) * t->b);
    args.weights = pick(t, 0, 2) ? input(t, expert_rows(&args.groups)) : NULL;
    args.bias = pick(t, 1, 2) ? floats(t, args.groups.experts * t->b) : NULL;
    args.addend = pick(t, 2, 2) ? input(t, t->a * t->b) : NULL;
    args.out = args.addend && pick(t, 3, 2) ? (activation *)args.addend : output(t, t->a * t->b);
    t->on->kernels.combine(t->on, &args);
}

void try_combine_grad(trial *t) {
    combine_grad_args args = {.groups = usual_groups(t), .hidden_width = t->b};
    const int64_t rows = expert_rows(&args.groups);
    args.width = matrix_side(t, &args.groups, t->c);
    args.hidden = input(t, rows * t->b);
    args.hidden_grad = trial_random(t, AS_ACTIVATION, rows * t->b, 0.1F);
    args.weights = input(t, rows);
    args.bias = pick(t, 0, 2) ? floats(t, args.groups.experts * args.width) : NULL;
    args.out_grad = trial_random(t, AS_ACTIVATION, t->a * args.width, 0.1F);
    args.weights_grad = output(t, rows);
    t->on->kernels.combine_grad(t->on, &args);
}

void try_separate_experts(trial *t) {
    separate_experts_args args = {.groups = usual_groups(t), .type = (dtype)pick(t, 0, 3)};
    args.count = matrix_side(t, &args.groups, t->b);
    args.from = trial_random(t, (trial_storage)args.type, args.count * args.groups.experts, 1);
    args.to = trial_random(t, (trial_storage)args.type, args.count * args.groups.experts, 1);
    t->exact = true;
    t->on->kernels.separate_experts(t->on, &args);
}

void try_interleave_experts(trial *t) {
    interleave_experts_args args = {.groups = usual_groups(t)};
    args.count = matrix_side(t, &args.groups, t->b);
    args.from = floats(t, args.count * args.groups.experts);
    args.to = floats(t, args.count * args.groups.experts);
    t->exact = true;
    t->on->kernels.interleave_experts(t->on, &args);
}
