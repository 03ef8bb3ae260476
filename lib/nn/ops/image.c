#include "nn/ops/image.h"

#include "nn/ops/products.h"

/* PyTorch's. */
static const float NORM_EPSILON = 1e-5F, NORM_MOMENTUM = 0.1F;

static tensor *image_tensor(tape *t, int64_t side, int64_t channels) {
    tensor *made = tape_tensor(t, t->rows->shape.records, side * side * channels);
    made->side = side;
    return made;
}

static int64_t channels_of(const tensor *x) {
    return x->width / (x->side * x->side);
}

tensor *op_pixels(tape *t, const pixel_rule *rule) {
    tensor *out = image_tensor(t, t->rows->capacity.image_size, rule->channels);
    LAUNCH(t->device, normalize_pixels, .count = out->rows * out->side * out->side, .rule = *rule,
           .pixels = t->rows->pixels, .out = out->data);
    return out;
}

typedef struct {
    const convolution_layer *layer;
    tensor *x, *residual, *convolved, *out;
    float *moments; /* [2, outputs] */
    bool rectifies;
} convolution_saved;

/* For the convolution and then for the norm. Its size is one of few, and the same for any number of images. */
static int64_t workspace_bytes(const tape *t, window_shape shape) {
    shape.images = t->rows->capacity.tokens;
    const int64_t of_convolution = t->device->kernels.convolution_workspace_floats(t->device, &shape);
    int64_t floats = 1 << 16;
    while (floats < MAX(of_convolution, CHANNEL_WORKSPACE_ROWS * shape.outputs))
        floats *= 2;
    return floats * (int64_t)sizeof(float);
}

static convolution convolution_begin(tape *t, const tensor *x, const convolution_layer *layer) {
    const window_shape shape = {x->rows, x->side, channels_of(x), layer->filters->rows, layer->kernel, layer->stride};
    const int64_t bytes = workspace_bytes(t, shape);
    CHECK(window_depth(&shape) == layer->filters->columns);
    return (convolution){shape, device_take(t->device, bytes), bytes / (int64_t)sizeof(float)};
}

static void convolution_end(tape *t, const convolution *of, int products) {
    device_release(t->device, of->workspace, of->workspace_floats * (int64_t)sizeof(float));
    t->flops += 2.0 * products * (double)(window_out_pixels(&of->shape) * window_depth(&of->shape) * of->shape.outputs);
}

static channel_batch channels_in(const convolution *of, const convolution_saved *s) {
    const int64_t width = of->shape.outputs;
    return (channel_batch){
        window_out_pixels(&of->shape), width, s->convolved->data, s->moments, s->moments + width, of->workspace};
}

static void convolution_backward(tape *t, const void *saved) {
    const convolution_saved *s = saved;
    const convolution_layer *layer = s->layer;
    device *on = t->device;
    const convolution of = convolution_begin(t, s->x, layer);
    activation *convolved_grad = s->convolved->data; /* nothing reads that again */
    LAUNCH(on, batch_norm_grad, .of = channels_in(&of, s), .epsilon = NORM_EPSILON,
           .weight = parameter_values(layer->weight), .rectified = s->rectifies ? s->out->data : NULL,
           .out_grad = s->out->grad, .x_grad = convolved_grad, .factor = tape_unscale(t),
           .weight_grad = parameter_gradient(layer->weight), .bias_grad = parameter_gradient(layer->bias));
    if (s->residual)
        tape_give_grad(t, s->residual, &s->out->grad);
    device_release(on, s->out->data, s->out->bytes); /* early, so that x's gradient can take its place */
    s->out->data = NULL;
    LAUNCH(on, convolve_weight_grad, .of = of, .x = s->x->data, .out_grad = convolved_grad, .factor = tape_unscale(t),
           .weight_grad = parameter_gradient(layer->filters));
    if (s->x->needs_grad) {
        bool accumulate;
        activation *x_grad = tape_grad(t, s->x, &accumulate);
        LAUNCH(on, convolve_input_grad, .of = of, .out_grad = convolved_grad,
               .weights = parameter_values(layer->filters), .x_grad = x_grad, .accumulate = accumulate);
    }
    convolution_end(t, &of, 1 + s->x->needs_grad);
}

static void measure(tape *t, const channel_batch *of, const parameter *running) {
    channel_moments_args args = {.of = *of, .momentum = NORM_MOMENTUM};
    if (!t->repeating) {
        args.running_mean = running->group->advanced + running->offset;
        args.running_variance = args.running_mean + of->width;
        args.passes = args.running_variance + of->width;
    }
    t->device->kernels.channel_moments(t->device, &args);
}

tensor *op_convolve(tape *t, tensor *x, const convolution_layer *layer, tensor *residual, bool rectifies) {
    tape_save(t, x);
    tape_read(t, residual);
    device *on = t->device;
    const convolution of = convolution_begin(t, x, layer);
    const int64_t side = window_out_side(&of.shape), outputs = of.shape.outputs;
    convolution_saved s = {layer, x, residual, image_tensor(t, side, outputs), .rectifies = rectifies};
    s.out = t->recording ? image_tensor(t, side, outputs) : s.convolved;
    s.moments = t->recording ? tape_scratch_bytes(t, 2 * outputs * (int64_t)sizeof(float))
                             : (float *)parameter_values(layer->running);
    const channel_batch channels = channels_in(&of, &s);
    LAUNCH(on, convolve, .of = of, .x = x->data, .weights = parameter_values(layer->filters), .out = s.convolved->data);
    if (t->recording)
        measure(t, &channels, layer->running);
    LAUNCH(on, batch_norm, .of = channels, .epsilon = NORM_EPSILON, .weight = parameter_values(layer->weight),
           .bias = parameter_values(layer->bias), .addend = residual ? residual->data : NULL, .rectifies = rectifies,
           .out = s.out->data);
    tape_save_if(t, s.out, rectifies);
    convolution_end(t, &of, 1);
    RECORD(t, true, s.out, convolution_backward, s);
    return s.out;
}

typedef struct {
    window_shape shape;
    tensor *x, *choice, *out;
} pool_saved;

static void max_pool_backward(tape *t, const void *saved) {
    const pool_saved *s = saved;
    activation *x_grad = device_take(t->device, s->x->bytes);
    LAUNCH(t->device, max_pool_grad, .shape = s->shape, .out_grad = s->out->grad, .choice = s->choice->data,
           .x_grad = x_grad);
    tape_give_grad(t, s->x, &x_grad);
}

tensor *op_max_pool(tape *t, tensor *x, int64_t kernel, int64_t stride) {
    tape_read(t, x);
    pool_saved s = {{x->rows, x->side, channels_of(x), channels_of(x), kernel, stride}, .x = x};
    s.choice = image_tensor(t, window_out_side(&s.shape), s.shape.outputs);
    s.out = image_tensor(t, window_out_side(&s.shape), s.shape.outputs);
    LAUNCH(t->device, max_pool, .shape = s.shape, .x = x->data, .out = s.out->data, .choice = s.choice->data);
    RECORD(t, x->needs_grad, s.out, max_pool_backward, s);
    return s.out;
}

static void average_pool_backward(tape *t, const void *saved) {
    const pool_saved *s = saved;
    activation *x_grad = device_take(t->device, s->x->bytes);
    LAUNCH(t->device, average_pool_grad, .images = s->x->rows, .pixels = s->x->side * s->x->side,
           .width = s->out->width, .from = s->out->grad, .to = x_grad);
    tape_give_grad(t, s->x, &x_grad);
}

tensor *op_average_pool(tape *t, tensor *x) {
    tape_read(t, x);
    const pool_saved s = {.x = x, .out = image_tensor(t, 1, channels_of(x))};
    LAUNCH(t->device, average_pool, .images = x->rows, .pixels = x->side * x->side, .width = s.out->width,
           .from = x->data, .to = s.out->data);
    RECORD(t, x->needs_grad, s.out, average_pool_backward, s);
    return s.out;
}
