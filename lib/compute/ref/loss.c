#include "compute/ref/ref.h"

KERNEL(softmax_sums) {
    for (int64_t r = 0; r < args->rows; r++) {
        const float *logits = args->logits + r * args->stride;
        int32_t best = 0;
        for (int32_t j = 1; j < args->width; j++)
            best = logits[j] > logits[best] ? j : best;
        double sum = 0;
        for (int64_t j = 0; j < args->width; j++)
            sum += exp((double)logits[j] - logits[best]);
        args->statistics[r] = (softmax_statistics){logits[best], (float)sum, logits[args->labels[r]], best};
    }
}

KERNEL(softmax_grad) {
    const softmax_sums_args *of = &args->of;
    for (int64_t r = 0; r < of->rows; r++) {
        const softmax_statistics *row = &of->statistics[r];
        float *logits = of->logits + r * of->stride;
        for (int64_t j = 0; j < of->stride; j++) {
            double probability = j < of->width ? exp((double)logits[j] - row->highest) / row->sum : 0;
            logits[j] = (float)((probability - (j == of->labels[r])) * args->scale);
        }
    }
}
