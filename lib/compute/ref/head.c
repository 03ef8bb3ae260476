#include "compute/ref/ref.h"

static double slope(value_loss_kind kind, double logit, double wanted) {
    return kind == LOSS_BINARY ? 1 / (1 + exp(-logit)) - wanted : 2 * (logit - wanted);
}

KERNEL(value_loss) {
    for (int64_t r = 0; r < args->rows; r++) {
        float *logits = args->logits + r * args->stride;
        const int64_t real = args->tokens[r] < 0 ? 0 : args->width, first = r * args->width;
        for (int64_t j = 0; j < real; j++)
            args->outputs[first + j] = logits[j];
        for (int64_t j = 0; args->with_gradient && j < args->stride; j++)
            logits[j] = j < real ? (float)(args->scale * slope(args->kind, logits[j], args->wanted[first + j])) : 0;
    }
}

KERNEL(argmax) {
    for (int64_t r = 0; r < args->rows; r++) {
        const float *logits = args->logits + r * args->stride;
        int32_t best = 0;
        for (int32_t j = 1; j < args->width; j++)
            if (logits[j] > logits[best] || (isnan(logits[best]) && !isnan(logits[j])))
                best = j;
        args->out[r] = best;
    }
}

KERNEL(record_mean) {
    for (int64_t record = 0; record < args->records; record++) {
        const int64_t first = args->offsets[record], end = args->offsets[record + 1];
        for (int64_t column = 0; column < args->width; column++) {
            double sum = 0;
            for (int64_t row = first; row < end; row++)
                sum += args->x[row * args->width + column];
            for (int64_t row = first; row < end; row++)
                args->out[row * args->width + column] = (float)(sum / (double)(end - first));
        }
    }
}
