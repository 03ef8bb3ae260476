#include "compute/ref/ref.h"

KERNEL(softmax_exp) {
    for (int64_t r = 0; r < args->rows; r++) {
        float *logits = args->logits + r * args->width, highest = -INFINITY, label_logit = logits[args->labels[r]];
        for (int64_t j = 0; j < args->width; j++)
            highest = fmaxf(highest, logits[j]);
        double sum = 0;
        for (int64_t j = 0; j < args->width; j++) {
            double exponential = exp((double)logits[j] - highest);
            sum += exponential;
            logits[j] = (float)exponential;
        }
        args->statistics[r] = (softmax_statistics){highest, (float)sum, label_logit};
    }
}

KERNEL(cross_entropy) {
    for (int64_t r = 0; r < args->rows; r++) {
        const softmax_statistics *row = &args->statistics[r];
        *args->loss += log((double)row->sum) + row->highest - row->label_logit;
        float *exponentials = args->exponentials + r * args->width;
        for (int64_t j = 0; j < args->width && args->gradient; j++)
            exponentials[j] = (float)((double)exponentials[j] / row->sum - (j == args->labels[r]));
    }
}
