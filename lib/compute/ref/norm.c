#include "compute/ref/ref.h"

static int64_t run_start(const norm_shape *shape, int64_t run) {
    return run / shape->groups * shape->stride + run % shape->groups * shape->width;
}

KERNEL(normalize) {
    const int64_t width = args->shape.width;
    for (int64_t run = 0; run < args->shape.rows * args->shape.groups; run++) {
        int64_t at = run_start(&args->shape, run);
        double mean = 0, variance = 0;
        for (int64_t j = 0; j < width && args->shape.centred; j++)
            mean += args->x[at + j] / (double)width;
        for (int64_t j = 0; j < width; j++)
            variance += pow(args->x[at + j] - mean, 2) / (double)width;
        double inverse = 1 / sqrt(variance + args->epsilon);
        args->statistics[run] = (norm_statistics){(float)mean, (float)inverse};
        for (int64_t j = 0; j < width; j++)
            args->out[at + j] =
                (float)((args->x[at + j] - mean) * inverse * args->weight[j] + (args->bias ? args->bias[j] : 0));
    }
}

static double normalized(const normalize_grad_args *args, int64_t run, int64_t j) {
    const norm_statistics *of = &args->statistics[run];
    return ((double)args->x[run_start(&args->shape, run) + j] - of->mean) * of->inverse_deviation;
}

KERNEL(normalize_grad) {
    const int64_t width = args->shape.width, runs = args->shape.rows * args->shape.groups;
    for (int64_t j = 0; j < width && args->weight_grad; j++) {
        double sum = 0;
        for (int64_t run = 0; run < runs; run++)
            sum += args->out_grad[run_start(&args->shape, run) + j] * normalized(args, run, j);
        args->weight_grad[j] = (float)(args->weight_grad[j] + sum * args->factor);
    }
    for (int64_t run = 0; run < runs; run++) {
        int64_t at = run_start(&args->shape, run);
        double along = 0, mean = 0;
        for (int64_t j = 0; j < width; j++) {
            double share = (double)args->out_grad[at + j] * args->weight[j] / (double)width;
            along += share * normalized(args, run, j);
            mean += args->shape.centred ? share : 0;
        }
        for (int64_t j = 0; j < width; j++) {
            double grad = args->statistics[run].inverse_deviation *
                          ((double)args->out_grad[at + j] * args->weight[j] - mean - normalized(args, run, j) * along);
            args->x_grad[at + j] = (float)(grad + (args->accumulate ? args->x_grad[at + j] : 0));
        }
    }
}
