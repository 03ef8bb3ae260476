#include "compute/ref/ref.h"

static int64_t weight_index(const window_shape *shape, int64_t output, int64_t input, int64_t tap) {
    return (output * shape->inputs + input) * shape->kernel * shape->kernel + tap;
}

int64_t ref_convolution_workspace_floats(const device *on, const window_shape *shape) {
    (void)on, (void)shape;
    return 0;
}

KERNEL(convolve) {
    const window_shape *s = &args->of.shape;
    for (int64_t at = 0; at < window_out_pixels(s) * s->outputs; at++) {
        double sum = 0;
        for (int64_t tap = 0; tap < s->kernel * s->kernel; tap++) {
            const int64_t source = window_source_pixel(s, at / s->outputs, tap), output = at % s->outputs;
            for (int64_t input = 0; source >= 0 && input < s->inputs; input++)
                sum += (double)args->x[source * s->inputs + input] *
                       ref_load(args->weights, on->settings.precision.matrices, weight_index(s, output, input, tap));
        }
        args->out[at] = (float)sum;
    }
}

KERNEL(convolve_input_grad) {
    const window_shape *s = &args->of.shape;
    for (int64_t at = 0; at < window_in_pixels(s) * s->inputs; at++) {
        double sum = args->accumulate ? args->x_grad[at] : 0;
        for (int64_t tap = 0; tap < s->kernel * s->kernel; tap++) {
            const int64_t reader = window_reader_pixel(s, at / s->inputs, tap), input = at % s->inputs;
            for (int64_t output = 0; reader >= 0 && output < s->outputs; output++)
                sum += (double)args->out_grad[reader * s->outputs + output] *
                       ref_load(args->weights, on->settings.precision.matrices, weight_index(s, output, input, tap));
        }
        args->x_grad[at] = (float)sum;
    }
}

KERNEL(convolve_weight_grad) {
    const window_shape *s = &args->of.shape;
    const int64_t pixels = window_out_pixels(s);
    int64_t *sources = NEW_ARRAY(int64_t, pixels);
    for (int64_t tap = 0; tap < s->kernel * s->kernel; tap++) {
        for (int64_t pixel = 0; pixel < pixels; pixel++)
            sources[pixel] = window_source_pixel(s, pixel, tap);
        for (int64_t pair = 0; pair < s->outputs * s->inputs; pair++) {
            const int64_t output = pair / s->inputs, input = pair % s->inputs;
            double sum = 0;
            for (int64_t pixel = 0; pixel < pixels; pixel++)
                if (sources[pixel] >= 0)
                    sum += (double)args->out_grad[pixel * s->outputs + output] *
                           args->x[sources[pixel] * s->inputs + input];
            float *grad = &args->weight_grad[weight_index(s, output, input, tap)];
            *grad = (float)(*grad + sum * args->factor);
        }
    }
    free(sources);
}
