/* The three matmuls of a weight, for the ops that have one: out = factor * x W^T, and its two gradients. */
#pragma once

#include "nn/store/parameters.h"
#include "nn/tape/tape.h"

typedef struct {
    const parameter *weight;
    bool transposed;               /* W is stored as [in, out] */
    int64_t rows, outputs;         /* of x, and of W */
    int64_t fillers;               /* the last of those rows, which are not the model's work */
    int64_t first_output;          /* where W starts among the parameter's rows, unless it is transposed */
    int64_t in_stride, out_stride; /* of x and of out, and of their gradients */
    float factor;
} product;

/* Over all of the pass's tokens. */
static inline product product_of(const tape *t, const parameter *weight, bool transposed, int64_t rows) {
    const int64_t outputs = transposed ? weight->columns : weight->rows,
                  inputs = transposed ? weight->rows : weight->columns;
    return (product){weight, transposed, rows, outputs, t->rows->fillers.tokens, 0, inputs, outputs, 1};
}

static inline int64_t product_inputs(const product *p) {
    return p->transposed ? p->weight->rows : p->weight->columns;
}

static inline matmul_operand product_weight(const product *p, bool transposed) {
    const int64_t skipped = dtype_bytes(p->weight->type, p->first_output * p->weight->columns);
    return (matmul_operand){(const char *)parameter_values(p->weight) + skipped, p->weight->columns, transposed};
}

static inline void product_run(tape *t, const product *p, const matmul_args *args) {
    t->device->kernels.matmul(t->device, args);
    t->flops += 2 * (double)(p->rows - p->fillers) * (double)p->outputs * (double)product_inputs(p);
}

/* Without a destination, for the caller to complete. */
static inline matmul_args product_forward_args(const product *p, const activation *x) {
    return (matmul_args){.m = p->rows,
                         .n = p->outputs,
                         .k = product_inputs(p),
                         .a = {x, p->in_stride, false},
                         .b = product_weight(p, !p->transposed),
                         .b_type = p->weight->type,
                         .factor = p->factor,
                         .out_stride = p->out_stride};
}

/* `addend` and `bias` may be NULL. */
static inline void product_forward(tape *t, const product *p, const activation *x, const activation *addend,
                                   const float *bias, activation *out) {
    matmul_args args = product_forward_args(p, x);
    args.out = out, args.addend = addend, args.bias = bias;
    product_run(t, p, &args);
}

/* Adds to W's gradient, if it has one. */
static inline void product_weight_grad(tape *t, const product *p, const activation *x, const activation *out_grad) {
    float *grad = parameter_gradient(p->weight);
    if (!grad)
        return;
    grad += p->first_output * p->weight->columns;
    matmul_operand first = {out_grad, p->out_stride, true}, second = {x, p->in_stride, false};
    if (p->transposed) {
        first = (matmul_operand){x, p->in_stride, true};
        second = (matmul_operand){out_grad, p->out_stride, false};
    }
    product_run(t, p,
                &(matmul_args){.m = p->transposed ? p->weight->rows : p->outputs,
                               .n = p->weight->columns,
                               .k = p->rows,
                               .a = first,
                               .b = second,
                               .b_type = t->device->activation_type,
                               .factor = p->factor * tape_unscale(t),
                               .out = grad,
                               .out_stride = p->weight->columns,
                               .float_out = true,
                               .addend = grad});
}

static inline void product_input_grad(tape *t, const product *p, const activation *out_grad, activation *x_grad,
                                      bool accumulate) {
    product_run(t, p,
                &(matmul_args){.m = p->rows,
                               .n = product_inputs(p),
                               .k = p->outputs,
                               .a = {out_grad, p->out_stride, false},
                               .b = product_weight(p, p->transposed),
                               .b_type = p->weight->type,
                               .factor = p->factor,
                               .out = x_grad,
                               .out_stride = p->in_stride,
                               .addend = accumulate ? x_grad : NULL});
}

/* Adds to a bias's gradient, if it has one. */
static inline void bias_backward(tape *t, const parameter *bias, const tensor *out) {
    if (parameter_trains(bias))
        LAUNCH(t->device, column_sum, .rows = out->rows, .width = out->width, .x = out->grad, .factor = tape_unscale(t),
               .out = parameter_gradient(bias));
}
