#include "compute/cpu/cpu.h"

KERNEL(softmax_exp) {
    const int64_t piece = 1024; /* a float sum over a whole vocabulary would lose the small terms */
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t r = 0; r < args->rows; r++) {
        float *logits = args->logits + r * args->width;
        float highest = row_highest(logits, args->width), label_logit = logits[args->labels[r]];
        double sum = 0;
        for (int64_t at = 0; at < args->width; at += piece)
            sum += row_exp(logits + at, highest, MIN(piece, args->width - at));
        args->statistics[r] = (softmax_statistics){highest, (float)sum, label_logit};
    }
}

KERNEL(cross_entropy) {
    for (const softmax_statistics *row = args->statistics; row < args->statistics + args->rows; row++)
        *args->loss += log((double)row->sum) + row->highest - row->label_logit;
    if (!args->gradient)
        return;
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t r = 0; r < args->rows; r++) {
        float *exponentials = args->exponentials + r * args->width;
        row_scale(exponentials, exponentials, 1 / args->statistics[r].sum, args->width);
        exponentials[args->labels[r]] -= 1;
    }
}
