/* How the kernels of mixer_kernels.h are tried. As in trial_kernels.c, the order of the arrays picks their data. */
#include "compute/checks/shorthands.h"

/* Records of any length, some shorter than the taps. The first row has `past` rows before it. */
static const int32_t *make_positions(trial *t, int64_t rows, int64_t past) {
    int32_t *positions = NEW_ARRAY(int32_t, rows);
    const int64_t usual_length = pick(t, 0, 2) ? 3 : 40;
    for (int64_t r = 0; r < rows; r++)
        positions[r] = r == 0 ? (int32_t)past : pick(t, 100 + (uint64_t)r, usual_length) ? positions[r - 1] + 1 : 0;
    const int32_t *copy = trial_copy(t, AS_BITS, rows, positions);
    free(positions);
    return copy;
}

/* x and its two gates lie side by side, as in a layer's projection. */
static causal_convolution make_convolution(trial *t, int64_t past) {
    const bool is_long = t->seed % 4 == 2; /* for several of a GPU's blocks down a channel */
    causal_convolution of = {.rows = is_long ? 300 + t->a : t->a,
                             .channels = is_long ? MIN(t->b, 33) : t->b,
                             .taps = 1 + pick(t, 1, MOST_TAPS),
                             .weight_type = (dtype)pick(t, 2, 3),
                             .silu = pick(t, 3, 2)};
    of.stride = 3 * of.channels + pick(t, 4, 2);
    of.positions = make_positions(t, of.rows, past);
    of.x = activation_at(t->on, input(t, (past + of.rows) * of.stride), past * of.stride);
    of.in_gate = pick(t, 5, 2) ? activation_at(t->on, of.x, of.channels) : NULL;
    of.out_gate = pick(t, 6, 2) ? activation_at(t->on, of.x, 2 * of.channels) : NULL;
    of.weight = trial_random(t, (trial_storage)of.weight_type, of.channels * of.taps, 0.5F);
    of.bias = pick(t, 7, 2) ? floats(t, of.channels) : NULL;
    return of;
}

void try_causal_convolve(trial *t) {
    const causal_convolution of = make_convolution(t, pick(t, 8, 2) * pick(t, 9, 10));
    LAUNCH(t->on, causal_convolve, .of = of, .out = output(t, of.rows * of.channels));
}

void try_causal_convolve_grad(trial *t) {
    causal_convolve_grad_args args = {.of = make_convolution(t, 0), .factor = 0.5F};
    const int64_t channels = args.of.channels;
    args.out_grad = trial_random(t, AS_ACTIVATION, args.of.rows * channels, 0.3F);
    args.x_grad = input(t, args.of.rows * args.of.stride); /* the other columns must stay */
    args.in_gate_grad = args.of.in_gate ? activation_at(t->on, args.x_grad, channels) : NULL;
    args.out_gate_grad = args.of.out_gate ? activation_at(t->on, args.x_grad, 2 * channels) : NULL;
    args.weight_grad = pick(t, 8, 4) ? floats(t, channels * args.of.taps) : NULL;
    args.bias_grad = args.of.bias && pick(t, 9, 4) ? floats(t, channels) : NULL;
    t->on->kernels.causal_convolve_grad(t->on, &args);
}

static gated_heads run_gated_norm(trial *t) {
    gated_heads of = {.rows = t->a, .heads = 1 + pick(t, 0, 3), .width = t->b};
    of.gate_stride = of.heads * of.width + 8 * pick(t, 1, 2);
    of.x = input(t, of.rows * of.heads * of.width);
    of.gates = trial_random(t, AS_ACTIVATION, of.rows * of.gate_stride, 2);
    of.weight = floats(t, of.width);
    of.inverse_rms = trial_random(t, AS_FLOAT, of.rows * of.heads, NAN);
    LAUNCH(t->on, gated_norm, .of = of, .epsilon = 0.1F, .out = output(t, of.rows * of.heads * of.width));
    return of;
}

void try_gated_norm(trial *t) {
    run_gated_norm(t);
}

void try_gated_norm_grad(trial *t) {
    gated_norm_grad_args args = {.of = run_gated_norm(t), .factor = 0.5F};
    args.grad = trial_random(t, AS_ACTIVATION, t->a * args.of.heads * t->b, 0.3F);
    args.gates_grad = input(t, t->a * args.of.gate_stride);
    args.weight_grad = pick(t, 2, 4) ? floats(t, t->b) : NULL;
    args.workspace = trial_random(t, AS_SCRATCH, SUM_PARTS * t->b, NAN);
    t->on->kernels.gated_norm_grad(t->on, &args);
}
