#include "compute/ref/ref.h"

/* f(x) of gate_kind, and its derivative. */
static double logit(gate_kind kind, double x) {
    return kind == GATE_GELU ? GELU_LINEAR * x + GELU_CUBIC * x * x * x : x;
}

static double logit_slope(gate_kind kind, double x) {
    return kind == GATE_GELU ? GELU_LINEAR + 3 * GELU_CUBIC * x * x : 1;
}

KERNEL(gate) {
    const int64_t width = args->width, inputs = gate_inputs(args->kind);
    for (int64_t r = 0; r < args->rows; r++) {
        for (int64_t j = 0; j < width; j++) {
            const int64_t at = inputs * r * width + j;
            const double x = args->x[at], up = inputs == 2 ? args->x[at + width] : 1;
            args->out[r * width + j] = (float)(x / (1 + exp(-logit(args->kind, x))) * up);
        }
    }
}

KERNEL(gate_grad) {
    const int64_t width = args->width, inputs = gate_inputs(args->kind);
    for (int64_t r = 0; r < args->rows; r++) {
        for (int64_t j = 0; j < width; j++) {
            const int64_t at = inputs * r * width + j;
            const double x = args->x[at], up = inputs == 2 ? args->x[at + width] : 1;
            const double sigmoid = 1 / (1 + exp(-logit(args->kind, x))), grad = args->out_grad[r * width + j];
            args->x_grad[at] = (float)(grad * up * sigmoid * (1 + x * (1 - sigmoid) * logit_slope(args->kind, x)));
            if (inputs == 2)
                args->x_grad[at + width] = (float)(grad * x * sigmoid);
        }
    }
}
