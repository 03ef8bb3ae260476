#include "compute/cpu/cpu.h"

static float exp_sum(const float *x, float shift, int64_t count) {
    vec sum = {0};
    LANEWISE(count, sum += vec_only(vec_exp(vec_load(x + i, n) - shift), n););
    return vec_sum(sum);
}

KERNEL(softmax_sums) {
    const int64_t piece = 1024; /* a float sum over a whole vocabulary would lose the small terms */
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t r = 0; r < args->rows; r++) {
        const float *logits = args->logits + r * args->stride;
        float highest = -INFINITY;
        int64_t best = 0;
        for (int64_t at = 0; at < args->width; at += piece) {
            float here = row_highest(logits + at, MIN(piece, args->width - at));
            if (here > highest)
                highest = here, best = at;
        }
        while (best + 1 < args->width && logits[best] != highest)
            best++;
        double sum = 0;
        for (int64_t at = 0; at < args->width; at += piece)
            sum += exp_sum(logits + at, highest, MIN(piece, args->width - at));
        const int32_t label = softmax_label_column(args, r);
        args->statistics[r] =
            (softmax_statistics){highest, (float)sum, label < 0 ? 0 : logits[label], args->first + (int32_t)best};
    }
}

/* A few numbers a row: there is nothing to gain. */
KERNEL(softmax_merge) {
    ref_kernels.softmax_merge(on, args);
}

KERNEL(softmax_grad) {
    const softmax_sums_args *of = &args->of;
#pragma omp parallel for num_threads(threads_for(on, of->rows * of->width))
    for (int64_t r = 0; r < of->rows; r++) {
        float *logits = of->logits + r * of->stride;
        const float highest = of->statistics[r].highest, share = args->scale / of->statistics[r].sum;
        LANEWISE(of->width, vec_store(logits + i, vec_exp(vec_load(logits + i, n) - highest) * share, n););
        const int32_t label = softmax_label_column(of, r);
        if (label >= 0)
            logits[label] -= args->scale;
        memset(logits + of->width, 0, (size_t)(of->stride - of->width) * sizeof(float));
    }
}

/* Next to a network's convolutions, its few classes cost nothing. */
KERNEL(class_loss) {
    ref_kernels.class_loss(on, args);
}
