/* The three matmuls of a weight W[out, in], for the ops that have one. */
#pragma once

#include "nn/parameters.h"
#include "nn/tape.h"

/* out[rows, out] = x W^T + addend + bias; the last two may be NULL. */
static inline void product_forward(tape *t, const parameter *weight, int64_t rows, const float *x, const float *addend,
                                   const float *bias, float *out) {
    LAUNCH(t->device, matmul, .m = rows, .n = weight->rows, .k = weight->columns, .a = {x, weight->columns, false},
           .b = {parameter_data(weight, PLANE_WEIGHTS), weight->columns, true}, .out = out, .addend = addend,
           .bias = bias);
    t->flops += 2 * (double)rows * (double)parameter_elements(weight);
}

/* Adds out_grad^T x to W's gradient, then sets x_grad to out_grad W, or adds that to it. x_grad may be x. */
static inline void product_backward(device *on, const parameter *weight, int64_t rows, const float *x,
                                    const float *out_grad, float *x_grad, bool accumulate) {
    float *weight_grad = parameter_data(weight, PLANE_GRADIENT);
    LAUNCH(on, matmul, .m = weight->rows, .n = weight->columns, .k = rows, .a = {out_grad, weight->rows, true},
           .b = {x, weight->columns, false}, .out = weight_grad, .addend = weight_grad);
    LAUNCH(on, matmul, .m = rows, .n = weight->columns, .k = weight->rows, .a = {out_grad, weight->rows, false},
           .b = {parameter_data(weight, PLANE_WEIGHTS), weight->columns, false}, .out = x_grad,
           .addend = accumulate ? x_grad : NULL);
}
