#include "compute/cpu/cpu.h"

static void turn_into_gradient(const value_loss_args *args, float *logits, const float *wanted, int64_t count) {
    const float scale = args->scale;
    if (args->kind == LOSS_BINARY)
        LANEWISE(count, vec_store(logits + i,
                                  (1 / (1 + vec_exp(-vec_load(logits + i, n))) - vec_load(wanted + i, n)) * scale, n););
    else
        LANEWISE(count, vec_store(logits + i, (vec_load(logits + i, n) - vec_load(wanted + i, n)) * (2 * scale), n););
}

KERNEL(value_loss) {
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t r = 0; r < args->rows; r++) {
        float *logits = args->logits + r * args->stride;
        const int64_t real = args->tokens[r] < 0 ? 0 : args->width;
        if (real)
            memcpy(args->outputs + r * real, logits, (size_t)real * sizeof(float));
        if (real && args->with_gradient)
            turn_into_gradient(args, logits, args->wanted + r * real, real);
        if (args->with_gradient)
            memset(logits + real, 0, (size_t)(args->stride - real) * sizeof(float));
    }
}

/* One comparison for each logit, in an evaluation alone, and each logit took a whole dot product. */
KERNEL(argmax) {
    ref_kernels.argmax(on, args);
}
