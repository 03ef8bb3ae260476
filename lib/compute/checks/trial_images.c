/* How the kernels of image_kernels.h are tried. As in trial_kernels.c, the order of the arrays picks their data. */
#include "compute/checks/shorthands.h"

void try_normalize_pixels(trial *t) {
    const int64_t count = t->a * 7, words = divide_up(count * PIXEL_CHANNELS, 4);
    const pixel_rule rule = {pick(t, 0, 3) ? 3 : 1, {0.017F, 0.018F, 0.016F}, {-2.1F, -2.0F, -1.8F}};
    const uint8_t *pixels = trial_random(t, AS_BITS, words, 1);
    LAUNCH(t->on, normalize_pixels, .count = count, .rule = rule, .pixels = pixels,
           .out = output(t, count * rule.channels));
}

void try_cut_patches(trial *t) {
    const int64_t patch = 1 + pick(t, 2, 5), side = patch * (1 + t->a % 4) + t->b % patch;
    cut_patches_args args = {1 + pick(t, 1, 3), side, patch,
                             .rule = {pick(t, 0, 3) ? 3 : 1, {0.017F, 0.018F, 0.016F}, {-2.1F, -2.0F, -1.8F}}};
    args.pixels = trial_random(t, AS_BITS, divide_up(args.images * side * side * PIXEL_CHANNELS, 4), 1);
    args.out = output(t, args.images * patch_rows(&args) * patch_width(&args));
    t->on->kernels.cut_patches(t->on, &args);
}

/* The first few are a ResNet's own kinds, and between them fill several blocks in every direction. */
static window_shape make_window(const trial *t) {
    static const window_shape usual[] = {{2, 3, 70, 35, 3, 1}, {2, 9, 16, 24, 3, 2}, {2, 26, 3, 8, 7, 2},
                                         {3, 5, 24, 17, 1, 2}, {2, 4, 16, 40, 1, 1}, {1, 2, 64, 130, 3, 1},
                                         {2, 7, 32, 64, 3, 1}};
    /* Too slow for the host runner, which stops at earlier seeds: several rounds of Winograd's, and sums in parts. */
    enum { FIRST_LARGE = 52 };
    static const window_shape large[] = {
        {15, 11, 32, 32, 3, 1}, {3, 53, 3, 7, 3, 2}, {2, 33, 16, 9, 1, 1}, {2, 33, 5, 9, 1, 1}};
    static const int64_t channels[] = {1, 3, 7, 8, 16, 17};
    if (t->seed < COUNT(usual))
        return usual[t->seed];
    if (t->seed >= FIRST_LARGE && t->seed - FIRST_LARGE < COUNT(large))
        return large[t->seed - FIRST_LARGE];
    return (window_shape){1 + pick(t, 0, 3),
                          1 + pick(t, 1, 8),
                          channels[pick(t, 2, COUNT(channels))],
                          channels[pick(t, 3, COUNT(channels))],
                          (int64_t[]){1, 3, 3, 3, 5, 7}[pick(t, 4, 6)],
                          1 + pick(t, 5, MOST_STRIDE)};
}

static convolution make_convolution(trial *t) {
    convolution of = {.shape = make_window(t)};
    of.workspace_floats = t->on->kernels.convolution_workspace_floats(t->on, &of.shape);
    of.workspace = trial_random(t, AS_SCRATCH, of.workspace_floats, NAN);
    return of;
}

/* Scaled so that a sum of `terms` products is near 1. */
static const void *make_weights(trial *t, const window_shape *s, int64_t terms) {
    return trial_random(t, (trial_storage)t->on->settings.precision.matrices, s->outputs * window_depth(s),
                        1 / sqrtf((float)terms));
}

void try_convolve(trial *t) {
    const convolution of = make_convolution(t);
    const window_shape *s = &of.shape;
    const activation *x = input(t, window_in_pixels(s) * s->inputs);
    const void *weights = make_weights(t, s, window_depth(s));
    LAUNCH(t->on, convolve, .of = of, .x = x, .weights = weights, .out = output(t, window_out_pixels(s) * s->outputs));
}

void try_convolve_input_grad(trial *t) {
    const convolution of = make_convolution(t);
    const window_shape *s = &of.shape;
    const bool accumulate = pick(t, 6, 2);
    const activation *out_grad = input(t, window_out_pixels(s) * s->outputs);
    const void *weights = make_weights(t, s, s->kernel * s->kernel * s->outputs);
    activation *x_grad = trial_random(t, AS_ACTIVATION, window_in_pixels(s) * s->inputs, accumulate ? 1 : NAN);
    LAUNCH(t->on, convolve_input_grad, .of = of, .out_grad = out_grad, .weights = weights, .x_grad = x_grad,
           .accumulate = accumulate);
}

void try_convolve_weight_grad(trial *t) {
    const convolution of = make_convolution(t);
    const window_shape *s = &of.shape;
    const activation *x = input(t, window_in_pixels(s) * s->inputs);
    const activation *out_grad =
        trial_random(t, AS_ACTIVATION, window_out_pixels(s) * s->outputs, 1 / sqrtf((float)window_out_pixels(s)));
    LAUNCH(t->on, convolve_weight_grad, .of = of, .x = x, .out_grad = out_grad, .factor = 0.5F,
           .weight_grad = floats(t, s->outputs * window_depth(s)));
}

/* Its columns lie far from zero. */
static channel_batch run_channel_moments(trial *t) {
    channel_batch of = {t->seed ? t->a : 300, .width = t->seed ? MIN(t->b, 48) : 264};
    float *values = NEW_ARRAY(float, of.rows *of.width);
    for (int64_t at = 0; at < of.rows * of.width; at++)
        values[at] = (float)(at % of.width % 5 * 4) + (float)pick(t, (uint64_t)at + 100, 64) / 16;
    of.x = trial_copy(t, AS_ACTIVATION, of.rows * of.width, values);
    free(values);
    of.mean = trial_random(t, AS_FLOAT, of.width, NAN);
    of.variance = trial_random(t, AS_FLOAT, of.width, NAN);
    of.workspace = trial_random(t, AS_SCRATCH, CHANNEL_WORKSPACE_ROWS * of.width, NAN);
    channel_moments_args args = {.of = of, .momentum = 0.1F};
    args.running_mean = floats(t, of.width);
    args.running_variance = floats(t, of.width);
    args.passes = pick(t, 0, 3) ? floats(t, 1) : NULL;
    t->on->kernels.channel_moments(t->on, &args);
    return of;
}

void try_channel_moments(trial *t) {
    run_channel_moments(t);
}

void try_batch_norm(trial *t) {
    batch_norm_args args = {.of = run_channel_moments(t), .epsilon = 0.5F, .rectifies = pick(t, 1, 2)};
    const int64_t count = args.of.rows * args.of.width;
    args.weight = floats(t, args.of.width);
    args.bias = floats(t, args.of.width);
    args.addend = pick(t, 2, 2) ? input(t, count) : NULL;
    args.out = pick(t, 3, 2) ? (activation *)args.of.x : output(t, count);
    t->on->kernels.batch_norm(t->on, &args);
}

void try_batch_norm_grad(trial *t) {
    batch_norm_grad_args args = {.of = run_channel_moments(t), .epsilon = 0.5F, .factor = 0.5F};
    const int64_t count = args.of.rows * args.of.width;
    args.weight = floats(t, args.of.width);
    args.rectified = pick(t, 1, 3) ? input(t, count) : NULL;
    args.out_grad = trial_random(t, AS_ACTIVATION, count, 0.3F);
    args.x_grad = pick(t, 2, 2) ? (activation *)args.of.x : output(t, count);
    args.weight_grad = floats(t, args.of.width);
    args.bias_grad = floats(t, args.of.width);
    t->on->kernels.batch_norm_grad(t->on, &args);
}

/* With few different values, so that taps tie. */
static max_pool_args run_max_pool(trial *t) {
    max_pool_args args = {.shape = make_window(t)};
    const int64_t width = args.shape.outputs = args.shape.inputs, count = window_in_pixels(&args.shape) * width;
    float *values = NEW_ARRAY(float, count);
    for (int64_t at = 0; at < count; at++)
        values[at] = at % 61 == 60 ? NAN : (float)pick(t, (uint64_t)at + 100, 12) - 9;
    args.x = trial_copy(t, AS_ACTIVATION, count, values);
    free(values);
    args.out = output(t, window_out_pixels(&args.shape) * width);
    args.choice = output(t, window_out_pixels(&args.shape) * width);
    t->exact = true;
    t->on->kernels.max_pool(t->on, &args);
    return args;
}

void try_max_pool(trial *t) {
    run_max_pool(t);
}

void try_max_pool_grad(trial *t) {
    const max_pool_args forward = run_max_pool(t);
    const window_shape *s = &forward.shape;
    const activation *out_grad = input(t, window_out_pixels(s) * s->inputs);
    LAUNCH(t->on, max_pool_grad, .shape = *s, .out_grad = out_grad, .choice = forward.choice,
           .x_grad = output(t, window_in_pixels(s) * s->inputs));
}

void try_average_pool(trial *t) {
    const int64_t images = 1 + pick(t, 0, 3), pixels = 1 + pick(t, 1, 20);
    const activation *x = input(t, images * pixels * t->b);
    LAUNCH(t->on, average_pool, .images = images, .pixels = pixels, .width = t->b, .from = x,
           .to = output(t, images * t->b));
}

void try_average_pool_grad(trial *t) {
    const int64_t images = 1 + pick(t, 0, 3), pixels = 1 + pick(t, 1, 20);
    const activation *out_grad = input(t, images * t->b);
    LAUNCH(t->on, average_pool_grad, .images = images, .pixels = pixels, .width = t->b, .from = out_grad,
           .to = output(t, images * pixels * t->b));
}
