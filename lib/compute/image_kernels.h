/* The arguments of the kernels that work on images; part of kernels.h, whose rules hold here.
 *
 * Images are square, and their channels come last: [images, side, side, channels]. */
#pragma once

enum { PIXEL_CHANNELS = 3 };

/* out[count, channels] = pixel * scale + shift, from RGB bytes. A lone channel is their luma, as Pillow rounds it. */
typedef struct {
    int64_t channels;
    float scale[PIXEL_CHANNELS], shift[PIXEL_CHANNELS];
} pixel_rule;

typedef struct {
    int64_t count;
    pixel_rule rule;
    const uint8_t *pixels;
    activation *out;
} normalize_pixels_args;

PORTABLE float pixel_normalized(const pixel_rule *rule, const uint8_t *rgb, int channel) {
    const int level =
        rule->channels == 1 ? (rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 32768) >> 16 : rgb[channel];
    return (float)level * rule->scale[channel] + rule->shift[channel];
}

/* Normalises images into the rows of a vision transformer: for each, a row of zeros where its class token will be, and
 * then a row for each patch, [channels, patch, patch]. Pixels beyond the last whole patch are not read. */
typedef struct {
    int64_t images, side, patch;
    pixel_rule rule;
    const uint8_t *pixels;
    activation *out;
} cut_patches_args;

/* Of one image. */
PORTABLE int64_t patch_rows(const cut_patches_args *args) {
    return 1 + args->side / args->patch * (args->side / args->patch);
}

PORTABLE int64_t patch_width(const cut_patches_args *args) {
    return args->rule.channels * args->patch * args->patch;
}

/* The top left pixel of a row of `out`, counted over all images; -1 for a class token. */
PORTABLE int64_t patch_corner(const cut_patches_args *args, int64_t row) {
    const int64_t across = args->side / args->patch, image = row / patch_rows(args), index = row % patch_rows(args) - 1;
    return index < 0 ? -1
                     : (image * args->side + index / across * args->patch) * args->side + index % across * args->patch;
}

/* So few strides need no division. */
enum { MOST_KERNEL = 7, MOST_STRIDE = 2 };

/* A square window with an odd side, `kernel`, slides over images that are padded by kernel / 2. Each of its places is a
 * *tap*, numbered row by row. */
typedef struct {
    int64_t images, side, inputs, outputs, kernel, stride;
} window_shape;

PORTABLE int64_t window_out_side(const window_shape *shape) {
    return ((shape->side - 1) >> (shape->stride - 1)) + 1;
}

PORTABLE int64_t window_in_pixels(const window_shape *shape) {
    return shape->images * shape->side * shape->side;
}

PORTABLE int64_t window_out_pixels(const window_shape *shape) {
    return shape->images * window_out_side(shape) * window_out_side(shape);
}

/* The inputs under one window. */
PORTABLE int64_t window_depth(const window_shape *shape) {
    return shape->kernel * shape->kernel * shape->inputs;
}

/* Along one axis: the input that an output reads through a tap, or the output that reads an input; -1 if none. */
PORTABLE int64_t window_source(const window_shape *shape, int64_t output, int64_t tap) {
    const int64_t input = output * shape->stride + tap - shape->kernel / 2;
    return input >= 0 && input < shape->side ? input : -1;
}

PORTABLE int64_t window_reader(const window_shape *shape, int64_t input, int64_t tap) {
    const int64_t centre = input - tap + shape->kernel / 2;
    return centre < 0 || centre >= shape->side || centre & (shape->stride - 1) ? -1 : centre >> (shape->stride - 1);
}

/* The same between whole pixels, counted over all images. */
PORTABLE int64_t window_source_pixel(const window_shape *shape, int64_t pixel, int64_t tap) {
    const int64_t side = window_out_side(shape), row = pixel / side;
    const int64_t y = window_source(shape, row % side, tap / shape->kernel);
    const int64_t x = window_source(shape, pixel % side, tap % shape->kernel);
    return y < 0 || x < 0 ? -1 : (row / side * shape->side + y) * shape->side + x;
}

PORTABLE int64_t window_reader_pixel(const window_shape *shape, int64_t pixel, int64_t tap) {
    const int64_t side = window_out_side(shape), row = pixel / shape->side;
    const int64_t y = window_reader(shape, row % shape->side, tap / shape->kernel);
    const int64_t x = window_reader(shape, pixel % shape->side, tap % shape->kernel);
    return y < 0 || x < 0 ? -1 : (row / shape->side * side + y) * side + x;
}

/* A convolution without bias. Its weights are [outputs, inputs, kernel, kernel], as files have them, in the precision's
 * type. The workspace is as the table asks for this shape, or for the same with more images. */
typedef struct {
    window_shape shape;
    float *workspace;
    int64_t workspace_floats;
} convolution;

typedef struct {
    convolution of;
    const activation *x;
    const void *weights;
    activation *out;
} convolve_args;

typedef struct {
    convolution of;
    const activation *out_grad;
    const void *weights;
    activation *x_grad;
    bool accumulate; /* add to x_grad rather than overwrite it */
} convolve_input_grad_args;

typedef struct {
    convolution of;
    const activation *x, *out_grad;
    float factor;
    float *weight_grad; /* added to */
} convolve_weight_grad_args;

/* Batch norm sees a matrix with a row for each pixel. */
typedef struct {
    int64_t rows, width;
    const activation *x;
    float *mean, *variance; /* [width] */
    float *workspace;       /* [CHANNEL_WORKSPACE_ROWS, width] */
} channel_batch;

enum { CHANNEL_WORKSPACE_ROWS = 2 * SUM_PARTS + 4 };

/* Finds each column's mean and biased variance. Unless `passes` is NULL, it also counts one more of those, and moves
 * the running figures by `momentum` towards the mean and the unbiased variance. */
typedef struct {
    channel_batch of;
    float momentum;
    float *running_mean, *running_variance, *passes;
} channel_moments_args;

/* For each table, once it has a column's figures. */
PORTABLE void channel_moments_store(const channel_moments_args *args, int64_t column, float mean, float variance) {
    args->of.mean[column] = mean;
    args->of.variance[column] = variance;
    if (!args->passes)
        return;
    const float rows = (float)args->of.rows, unbiased = rows > 1 ? variance * rows / (rows - 1) : variance;
    args->running_mean[column] += args->momentum * (mean - args->running_mean[column]);
    args->running_variance[column] += args->momentum * (unbiased - args->running_variance[column]);
    if (column == 0)
        *args->passes += 1;
}

/* out = (x - mean) / sqrt(variance + epsilon) * weight + bias + addend, and then ReLU if it `rectifies`. */
typedef struct {
    channel_batch of;
    float epsilon;
    const float *weight, *bias;
    const activation *addend; /* or NULL */
    bool rectifies;
    activation *out; /* may be x */
} batch_norm_args;

/* Where the mean and the variance are those of x. */
typedef struct {
    channel_batch of;
    float epsilon;
    const float *weight;
    const activation *rectified; /* the forward's result if it was, else NULL */
    activation *out_grad;        /* becomes the addend's gradient: zero where ReLU gave zero */
    activation *x_grad;          /* overwritten; may be x */
    float factor;
    float *weight_grad, *bias_grad; /* added to */
} batch_norm_grad_args;

/* Each channel's greatest value under the window. `choice` gets the first tap that holds it, or the last with NaN. */
typedef struct {
    window_shape shape; /* with as many outputs as inputs */
    const activation *x;
    activation *out, *choice;
} max_pool_args;

typedef struct {
    window_shape shape;
    const activation *out_grad, *choice;
    activation *x_grad; /* overwritten */
} max_pool_grad_args;

/* to[images, width] = the mean over the pixels of from[images, pixels, width]. The gradient goes the other way. */
typedef struct {
    int64_t images, pixels, width;
    const activation *from;
    activation *to;
} average_pool_args;
typedef average_pool_args average_pool_grad_args;

/* clang-format off */
#define IMAGE_KERNELS(K) \
    K(normalize_pixels) K(convolve) K(convolve_input_grad) K(convolve_weight_grad) K(channel_moments) K(batch_norm) \
    K(batch_norm_grad) K(max_pool) K(max_pool_grad) K(average_pool) K(average_pool_grad) K(cut_patches)
/* clang-format on */
