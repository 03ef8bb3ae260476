/* A convolution with one tap and no stride is a matmul over the pixels, and so are its gradients. For the tables. */
#pragma once

#include "compute/device.h"

static inline bool is_pointwise(const window_shape *shape) {
    return shape->kernel == 1 && shape->stride == 1;
}

/* These three take any shape whose x has been unfolded: a row for each output pixel, with all that its window sees. */

static inline matmul_args pointwise_forward(const device *on, const convolve_args *args) {
    const window_shape *s = &args->of.shape;
    const int64_t depth = window_depth(s);
    const matmul_args product = {window_out_pixels(s),
                                 s->outputs,
                                 depth,
                                 {args->x, depth, false},
                                 {args->weights, depth, true},
                                 on->settings.precision.matrices,
                                 1,
                                 args->out,
                                 s->outputs,
                                 false,
                                 NULL,
                                 NULL};
    return product;
}

static inline matmul_args pointwise_input_grad(const device *on, const convolve_input_grad_args *args) {
    const window_shape *s = &args->of.shape;
    const int64_t depth = window_depth(s);
    const matmul_args product = {window_out_pixels(s),
                                 depth,
                                 s->outputs,
                                 {args->out_grad, s->outputs, false},
                                 {args->weights, depth, false},
                                 on->settings.precision.matrices,
                                 1,
                                 args->x_grad,
                                 depth,
                                 false,
                                 args->accumulate ? args->x_grad : NULL,
                                 NULL};
    return product;
}

static inline matmul_args pointwise_weight_grad(const device *on, const convolve_weight_grad_args *args) {
    const window_shape *s = &args->of.shape;
    const int64_t depth = window_depth(s);
    const matmul_args product = {s->outputs,
                                 depth,
                                 window_out_pixels(s),
                                 {args->out_grad, s->outputs, true},
                                 {args->x, depth, false},
                                 on->activation_type,
                                 args->factor,
                                 args->weight_grad,
                                 depth,
                                 true,
                                 args->weight_grad,
                                 NULL};
    return product;
}
