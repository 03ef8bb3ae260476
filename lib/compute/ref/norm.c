#include "compute/ref/ref.h"

static int64_t run_start(const norm_shape *shape, int64_t run) {
    return run / shape->groups * shape->stride + run % shape->groups * shape->width;
}

static double gain(const norm_shape *shape, const float *weight, int64_t j) {
    return weight ? (double)weight[j] + shape->offset : 1;
}

KERNEL(norm_sums) {
    for (int64_t run = 0; run < args->shape.rows * args->shape.groups; run++) {
        const int64_t at = run_start(&args->shape, run);
        double sum = 0;
        for (int64_t j = 0; j < args->shape.width; j++)
            sum += args->x[at + j] *
                   (args->out_grad ? args->out_grad[at + j] * gain(&args->shape, args->weight, j) : args->x[at + j]);
        args->out[run] = (float)sum;
    }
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
        if (args->whole.sums)
            variance = args->whole.sums[run] / (double)args->whole.width;
        double inverse = 1 / sqrt(variance + args->epsilon);
        args->statistics[run] = (norm_statistics){(float)mean, (float)inverse};
        for (int64_t j = 0; j < width; j++)
            args->out[at + j] = (float)((args->x[at + j] - mean) * inverse * gain(&args->shape, args->weight, j) +
                                        (args->bias ? args->bias[j] : 0) + (args->addend ? args->addend[at + j] : 0));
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
            double share = args->out_grad[at + j] * gain(&args->shape, args->weight, j) / (double)width;
            along += share * normalized(args, run, j);
            mean += args->shape.centred ? share : 0;
        }
        if (args->whole.sums)
            along = args->whole.sums[run] / (double)args->whole.width * args->statistics[run].inverse_deviation;
        for (int64_t j = 0; j < width; j++) {
            double grad = args->statistics[run].inverse_deviation *
                          (args->out_grad[at + j] * gain(&args->shape, args->weight, j) - mean -
                           normalized(args, run, j) * along);
            args->x_grad[at + j] = (float)(grad + (args->accumulate ? args->x_grad[at + j] : 0));
        }
    }
}
