#include "compute/ref/ref.h"

KERNEL(channel_moments) {
    const channel_batch *of = &args->of;
    for (int64_t j = 0; j < of->width; j++) {
        double mean = 0, variance = 0;
        for (int64_t row = 0; row < of->rows; row++)
            mean += of->x[row * of->width + j] / (double)of->rows;
        for (int64_t row = 0; row < of->rows; row++)
            variance += pow(of->x[row * of->width + j] - mean, 2) / (double)of->rows;
        channel_moments_store(args, j, (float)mean, (float)variance);
    }
}

static double normalized(const channel_batch *of, float epsilon, int64_t at) {
    return ((double)of->x[at] - of->mean[at % of->width]) / sqrt((double)of->variance[at % of->width] + epsilon);
}

KERNEL(batch_norm) {
    const channel_batch *of = &args->of;
    for (int64_t at = 0; at < of->rows * of->width; at++) {
        double value = normalized(of, args->epsilon, at) * args->weight[at % of->width] + args->bias[at % of->width] +
                       (args->addend ? args->addend[at] : 0);
        args->out[at] = args->rectifies && value < 0 ? 0 : (float)value;
    }
}

KERNEL(batch_norm_grad) {
    const channel_batch *of = &args->of;
    const int64_t end = of->rows * of->width;
    for (int64_t j = 0; j < of->width; j++) {
        double sum = 0, along = 0;
        for (int64_t at = j; at < end; at += of->width) {
            if (args->rectified && !(args->rectified[at] > 0))
                args->out_grad[at] = 0;
            sum += args->out_grad[at];
            along += args->out_grad[at] * normalized(of, args->epsilon, at);
        }
        args->weight_grad[j] = (float)(args->weight_grad[j] + along * args->factor);
        args->bias_grad[j] = (float)(args->bias_grad[j] + sum * args->factor);
        const double gain = args->weight[j] / sqrt((double)of->variance[j] + args->epsilon);
        for (int64_t at = j; at < end; at += of->width)
            args->x_grad[at] = (float)(gain * (args->out_grad[at] -
                                               (sum + normalized(of, args->epsilon, at) * along) / (double)of->rows));
    }
}
