/* How the gated delta rule is tried. */
#include "base/random.h"
#include "compute/checks/trials.h"

enum { MOST_RECORDS = 24 };

/* Only a few seeds have a real model's heads, which take `ref` long. */
static delta_layout make_layout(const trial *t) {
    static const int64_t key_widths[] = {16, 3, 8, 20, 33, 6, 12}, value_widths[] = {8, 40, 1, 16, 7, 33};
    if (t->is_large)
        return (delta_layout){4, 8, 128, 128};
    if (t->seed == 0)
        return (delta_layout){1, 2, 128, 128};
    if (t->seed == 7)
        return (delta_layout){1, 1, 72, 136};
    const int64_t key_heads = 1 + trial_pick(t, 0, 2);
    return (delta_layout){key_heads, key_heads * (1 + trial_pick(t, 1, 4 - key_heads)),
                          key_widths[t->seed % COUNT(key_widths)], value_widths[t->seed % COUNT(value_widths)]};
}

/* Many short records; or a few around the chunks of 32, 48 and 64; or one. */
static delta_shape make_shape(const trial *t, int32_t *offsets) {
    static const int32_t lengths[] = {131, 65, 1, 49, 97, 64, 47, 33, 63, 48, 31, 128, 2, 96, 32, 13, 193};
    const bool lone = t->seed % 4 == 2, many = t->seed % 8 == 3;
    delta_shape shape = {make_layout(t), .records = lone ? 1 : many ? MOST_RECORDS : 1 + (int64_t)(t->seed + 1) % 3};
    offsets[0] = 0;
    for (int64_t record = 0; record < shape.records; record++) {
        shape.tokens += many ? 1 + trial_pick(t, 100 + (uint64_t)record, 7)
                             : lengths[(t->seed + 2 * (uint64_t)record) % COUNT(lengths)] * (t->is_large ? 17 : 1);
        offsets[record + 1] = (int32_t)shape.tokens;
        shape.longest_record = MAX(shape.longest_record, offsets[record + 1] - offsets[record]);
    }
    return shape;
}

/* It leans one way, as after a SiLU, so that the tokens of a chunk depend on each other. */
static void shape_key(float *x, int64_t width, float norm) {
    float squares = 0;
    for (int64_t i = 0; i < width; i++) {
        x[i] += 0.5F;
        squares += x[i] * x[i];
    }
    for (int64_t i = 0; i < width; i++)
        x[i] *= norm / sqrtf(squares);
}

/* The sizes keep results and gradients well above the tolerance at every width. With `tiny_norms` some norms are below
 * the epsilon's root, which would magnify a gradient's rounding a thousand times. */
static const activation *make_qkv(trial *t, const delta_shape *shape, bool tiny_norms) {
    const int64_t width = delta_qkv_width(&shape->layout), key_width = shape->layout.key_width;
    const int64_t first_value = delta_columns(&shape->layout, 0).value;
    float *values = NEW_ARRAY(float, shape->tokens *width);
    random_normals(random_bits(t->seed, 77), 0, shape->tokens * width, 1, values);
    for (int64_t token = 0; token < shape->tokens; token++) {
        float *row = values + token * width;
        for (int64_t at = 0; at < first_value; at += key_width) {
            const int64_t kind = trial_pick(t, 1000 + (uint64_t)(token * width + at), 16);
            shape_key(row + at, key_width, tiny_norms && kind < 2 ? 5e-4F * (float)kind : 1 + (float)kind / 16);
        }
        for (int64_t at = first_value; at < width; at++)
            row[at] *= sqrtf((float)key_width) / 2;
    }
    const activation *qkv = trial_copy(t, AS_ACTIVATION, shape->tokens * width, values);
    free(values);
    return qkv;
}

/* Heads take turns: one remembers whole chunks, one a few tokens, and one almost nothing. */
static const float *make_a_log(trial *t, int64_t heads) {
    static const float kinds[] = {-5, 2.7F, -1.5F};
    float a_log[8];
    for (int64_t head = 0; head < heads; head++)
        a_log[head] = kinds[((uint64_t)head + t->seed / 5) % COUNT(kinds)];
    return trial_copy(t, AS_FLOAT, heads, a_log);
}

static delta_rule_args make_inputs(trial *t, bool gradient) {
    int32_t offsets[MOST_RECORDS + 1];
    delta_rule_args args = {.shape = make_shape(t, offsets)};
    const int64_t heads = args.shape.layout.value_heads;
    args.offsets = trial_copy(t, AS_BITS, args.shape.records + 1, offsets);
    args.qkv = make_qkv(t, &args.shape, !gradient);
    /* The wide ones shut and open both gates entirely, from one token to the next. */
    args.ab = trial_random(t, AS_ACTIVATION, args.shape.tokens * 2 * heads, t->seed % 5 == 4 ? 60 : 1.5F);
    args.a_log = make_a_log(t, heads);
    args.dt_bias = trial_random(t, AS_FLOAT, heads, 0.5F);
    args.workspace_floats = t->on->kernels.delta_workspace_floats(t->on, &args.shape, gradient);
    args.workspace = trial_random(t, AS_SCRATCH, args.workspace_floats, NAN);
    return args;
}

void try_delta_rule(trial *t) {
    delta_rule_args args = make_inputs(t, false);
    const delta_layout *layout = &args.shape.layout;
    args.out = trial_random(t, AS_ACTIVATION, args.shape.tokens * layout->value_heads * layout->value_width, NAN);
    t->on->kernels.delta_rule(t->on, &args);
}

void try_delta_rule_grad(trial *t) {
    delta_rule_grad_args args = {.forward = make_inputs(t, true), .factor = 0.5F};
    const delta_layout *layout = &args.forward.shape.layout;
    const int64_t tokens = args.forward.shape.tokens, heads = layout->value_heads;
    args.out_grad =
        trial_random(t, AS_ACTIVATION, tokens * heads * layout->value_width, 1 / sqrtf((float)layout->value_width));
    args.qkv_grad = trial_random(t, AS_ACTIVATION, tokens * delta_qkv_width(layout), NAN);
    args.ab_grad = trial_random(t, AS_ACTIVATION, tokens * 2 * heads, NAN);
    args.a_log_grad = t->seed % 7 != 5 ? trial_random(t, AS_FLOAT, heads, 1) : NULL;
    args.dt_bias_grad = t->seed % 6 != 5 ? trial_random(t, AS_FLOAT, heads, 1) : NULL;
    t->on->kernels.delta_rule_grad(t->on, &args);
}
