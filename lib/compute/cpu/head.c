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

/* A task takes a strip of one record's columns, so that one long record keeps all threads busy too. */
KERNEL(record_mean) {
    enum { STRIP = 128 };
    const int64_t width = args->width, strips = divide_up(width, STRIP);
#pragma omp parallel for num_threads(threads_for(on, args->tokens *width))
    for (int64_t task = 0; task < args->records * strips; task++) {
        const int64_t first = args->offsets[task / strips], end = args->offsets[task / strips + 1];
        const int64_t column = task % strips * STRIP, count = MIN(STRIP, width - column);
        float sums[STRIP] = {0};
        for (int64_t row = first; row < end; row++)
            row_add(sums, sums, args->x + row * width + column, count);
        LANEWISE(count, vec_store(sums + i, vec_load(sums + i, n) / (float)(end - first), n););
        for (int64_t row = first; row < end; row++)
            memcpy(args->out + row * width + column, sums, (size_t)count * sizeof *sums);
    }
}
