#include "compute/ref/ref.h"

KERNEL(swiglu) {
    const int64_t width = args->width;
    for (int64_t r = 0; r < args->rows; r++) {
        for (int64_t j = 0; j < width; j++) {
            double gate = args->x[2 * r * width + j], up = args->x[(2 * r + 1) * width + j];
            args->out[r * width + j] = (float)(gate / (1 + exp(-gate)) * up);
        }
    }
}

KERNEL(swiglu_grad) {
    const int64_t width = args->width;
    for (int64_t r = 0; r < args->rows; r++) {
        for (int64_t j = 0; j < width; j++) {
            double gate = args->x[2 * r * width + j], up = args->x[(2 * r + 1) * width + j];
            double sigmoid = 1 / (1 + exp(-gate)), grad = args->out_grad[r * width + j];
            args->x_grad[2 * r * width + j] = (float)(grad * up * sigmoid * (1 + gate * (1 - sigmoid)));
            args->x_grad[(2 * r + 1) * width + j] = (float)(grad * gate * sigmoid);
        }
    }
}

static double gelu_gate(double x) {
    return 1 / (1 + exp(-(GELU_LINEAR * x + GELU_CUBIC * x * x * x)));
}

KERNEL(gelu) {
    for (int64_t i = 0; i < args->rows * args->width; i++)
        args->out[i] = (float)(args->x[i] * gelu_gate(args->x[i]));
}

KERNEL(gelu_grad) {
    for (int64_t i = 0; i < args->rows * args->width; i++) {
        double x = args->x[i], gate = gelu_gate(x);
        args->x_grad[i] =
            (float)(args->out_grad[i] * gate * (1 + x * (1 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x)));
    }
}
