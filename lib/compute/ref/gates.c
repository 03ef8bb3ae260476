#include "compute/ref/ref.h"

/* The sigmoid in a kind's function of x. */
static double opening(gate_kind kind, double x) {
    return 1 / (1 + exp(-(gate_is_tanh_gelu(kind) ? GELU_LINEAR * x + GELU_CUBIC * x * x * x : x)));
}

static double normal_below(double x) {
    return erfc(-x * M_SQRT1_2) / 2;
}

static double function(gate_kind kind, double x) {
    if (gate_is_exact_gelu(kind))
        return x * normal_below(x);
    if (kind == GATE_TANH)
        return tanh(x);
    if (kind == GATE_RELU)
        return x < 0 ? 0 : x;
    return kind == GATE_SIGMOID ? opening(kind, x) : x * opening(kind, x);
}

static double derivative(gate_kind kind, double x) {
    if (gate_is_exact_gelu(kind))
        return normal_below(x) + x * NORMAL_PEAK * exp(-x * x / 2);
    if (kind == GATE_TANH)
        return 1 - tanh(x) * tanh(x);
    if (kind == GATE_RELU)
        return x <= 0 ? 0 : 1;
    const double open = opening(kind, x);
    const double slope = open * (1 - open) * (gate_is_tanh_gelu(kind) ? GELU_LINEAR + 3 * GELU_CUBIC * x * x : 1);
    return kind == GATE_SIGMOID ? slope : open + x * slope;
}

/* NaN stays NaN. */
static double clamped(double x, double lowest, double highest) {
    return x < lowest ? lowest : x > highest ? highest : x;
}

static void clamped_gate(const gate_args *args) {
    const double limit = args->clamp.limit;
    for (int64_t i = 0; i < args->rows * args->width; i++) {
        const double x = clamped(args->x[2 * i], -INFINITY, limit), up = clamped(args->x[2 * i + 1], -limit, limit);
        args->out[i] = (float)(x * opening(GATE_CLAMPED, args->clamp.sharpness * x) * (up + 1));
    }
}

/* As in torch.clamp, a value at the limit itself still has a gradient. */
static void clamped_gate_grad(const gate_grad_args *args) {
    const double limit = args->clamp.limit;
    for (int64_t i = 0; i < args->rows * args->width; i++) {
        const double x = clamped(args->x[2 * i], -INFINITY, limit), up = clamped(args->x[2 * i + 1], -limit, limit);
        const double grad = args->out_grad[i], sharp = args->clamp.sharpness * x;
        args->x_grad[2 * i] = args->x[2 * i] > limit ? 0 : (float)(grad * (up + 1) * derivative(GATE_CLAMPED, sharp));
        args->x_grad[2 * i + 1] =
            fabsf(args->x[2 * i + 1]) > limit ? 0 : (float)(grad * x * opening(GATE_CLAMPED, sharp));
    }
}

KERNEL(gate) {
    if (args->kind == GATE_CLAMPED) {
        clamped_gate(args);
        return;
    }
    const int64_t width = args->width, stride = gate_stride(args->kind, width, args->up);
    const float *ups = args->up ? args->up : args->x + width;
    for (int64_t r = 0; r < args->rows; r++) {
        for (int64_t j = 0; j < width; j++) {
            const double up = gate_inputs(args->kind) == 2 ? ups[r * stride + j] : 1;
            args->out[r * width + j] = (float)(function(args->kind, args->x[r * stride + j]) * up);
        }
    }
}

KERNEL(gate_grad) {
    if (args->kind == GATE_CLAMPED) {
        clamped_gate_grad(args);
        return;
    }
    const int64_t width = args->width, stride = gate_stride(args->kind, width, args->up);
    const bool is_gated = gate_inputs(args->kind) == 2;
    const float *ups = args->up ? args->up : args->x + width;
    float *up_grad = args->up ? args->up_grad : args->x_grad + width;
    for (int64_t r = 0; r < args->rows; r++) {
        for (int64_t j = 0; j < width; j++) {
            const int64_t at = r * stride + j;
            const double x = args->x[at], up = is_gated ? ups[at] : 1, grad = args->out_grad[r * width + j];
            args->x_grad[at] = (float)(grad * up * derivative(args->kind, x));
            if (is_gated)
                up_grad[at] = (float)(grad * function(args->kind, x));
        }
    }
}

KERNEL(gate_rows) {
    for (int64_t r = 0; r < args->rows; r++)
        for (int64_t at = r * args->width; at < (r + 1) * args->width; at++)
            args->out[at] = (float)(args->x[at] / (1 + exp(-(double)args->gates[r])) + args->addend[at]);
}

KERNEL(gate_rows_grad) {
    for (int64_t r = 0; r < args->rows; r++) {
        const double open = 1 / (1 + exp(-(double)args->gates[r]));
        double dot = 0;
        for (int64_t at = r * args->width; at < (r + 1) * args->width; at++) {
            dot += (double)args->out_grad[at] * args->x[at];
            args->x_grad[at] = (float)(open * args->out_grad[at]);
        }
        args->gates_grad[r] = (float)(dot * open * (1 - open));
    }
}
