#include "compute/cpu/cpu.h"

/* sigmoid(f(x)), with the f of gate_kind. */
INLINE vec opening(gate_kind kind, vec x) {
    if (kind == GATE_GELU)
        x *= vec_fma(x * x, vec_of((float)GELU_CUBIC), vec_of((float)GELU_LINEAR));
    return 1 / (1 + vec_exp(-x));
}

/* The derivative of x * open, divided by open. */
INLINE vec relative_slope(gate_kind kind, vec x, vec open) {
    if (kind != GATE_GELU)
        return vec_fma(x, 1 - open, vec_of(1));
    const vec slope = vec_fma(x * x, vec_of((float)(3 * GELU_CUBIC)), vec_of((float)GELU_LINEAR));
    return vec_fma(x * (1 - open), slope, vec_of(1));
}

KERNEL(gate) {
    const gate_kind kind = args->kind;
    const int64_t width = args->width, inputs = gate_inputs(kind);
#pragma omp parallel for num_threads(threads_for(on, args->rows *width))
    for (int64_t r = 0; r < args->rows; r++) {
        const float *in = args->x + inputs * r * width;
        float *out = args->out + r * width;
        LANEWISE(width, {
            const vec x = vec_load(in + i, n), result = x * opening(kind, x);
            vec_store(out + i, inputs == 2 ? result * vec_load(in + width + i, n) : result, n);
        });
    }
}

KERNEL(gate_grad) {
    const gate_kind kind = args->kind;
    const int64_t width = args->width, inputs = gate_inputs(kind);
#pragma omp parallel for num_threads(threads_for(on, args->rows *width))
    for (int64_t r = 0; r < args->rows; r++) {
        const float *in = args->x + inputs * r * width, *out_grad = args->out_grad + r * width;
        float *x_grad = args->x_grad + inputs * r * width;
        LANEWISE(width, {
            const vec x = vec_load(in + i, n), open = opening(kind, x);
            vec passed = vec_load(out_grad + i, n) * open;
            if (inputs == 2) {
                const vec up = vec_load(in + width + i, n);
                vec_store(x_grad + width + i, passed * x, n);
                passed *= up;
            }
            vec_store(x_grad + i, passed * relative_slope(kind, x, open), n);
        });
    }
}
