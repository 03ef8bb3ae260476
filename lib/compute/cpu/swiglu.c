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
