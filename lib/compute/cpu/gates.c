#include "compute/cpu/cpu.h"

INLINE vec sigmoid(vec x) {
    return 1 / (1 + vec_exp(-x));
}

KERNEL(swiglu) {
    const int64_t width = args->width;
#pragma omp parallel for num_threads(threads_for(on, args->rows *width))
    for (int64_t r = 0; r < args->rows; r++) {
        const float *x = args->x + 2 * r * width;
        float *out = args->out + r * width;
        LANEWISE(width, {
            vec gate = vec_load(x + i, n);
            vec_store(out + i, gate * sigmoid(gate) * vec_load(x + width + i, n), n);
        });
    }
}

KERNEL(swiglu_grad) {
    const int64_t width = args->width;
#pragma omp parallel for num_threads(threads_for(on, args->rows *width))
    for (int64_t r = 0; r < args->rows; r++) {
        const float *x = args->x + 2 * r * width, *out_grad = args->out_grad + r * width;
        float *x_grad = args->x_grad + 2 * r * width;
        LANEWISE(width, {
            vec gate = vec_load(x + i, n), up = vec_load(x + width + i, n), open = sigmoid(gate);
            vec passed = vec_load(out_grad + i, n) * open;
            vec_store(x_grad + i, passed * up * vec_fma(gate, 1 - open, vec_of(1)), n);
            vec_store(x_grad + width + i, passed * gate, n);
        });
    }
}

INLINE vec gelu_gate(vec x) {
    return sigmoid(x * vec_fma(x * x, vec_of((float)GELU_CUBIC), vec_of((float)GELU_LINEAR)));
}

KERNEL(gelu) {
    const int64_t width = args->width;
#pragma omp parallel for num_threads(threads_for(on, args->rows *width))
    for (int64_t r = 0; r < args->rows; r++) {
        const float *in = args->x + r * width;
        float *out = args->out + r * width;
        LANEWISE(width, {
            vec x = vec_load(in + i, n);
            vec_store(out + i, x * gelu_gate(x), n);
        });
    }
}

KERNEL(gelu_grad) {
    const int64_t width = args->width;
#pragma omp parallel for num_threads(threads_for(on, args->rows *width))
    for (int64_t r = 0; r < args->rows; r++) {
        const float *in = args->x + r * width, *out_grad = args->out_grad + r * width;
        float *x_grad = args->x_grad + r * width;
        LANEWISE(width, {
            vec x = vec_load(in + i, n), gate = gelu_gate(x);
            vec slope = vec_fma(x * x, vec_of((float)(3 * GELU_CUBIC)), vec_of((float)GELU_LINEAR));
            vec_store(x_grad + i, vec_load(out_grad + i, n) * gate * vec_fma(x * (1 - gate), slope, vec_of(1)), n);
        });
    }
}
