#include "compute/ref/ref.h"

static int64_t run_start(const norm_shape *shape, int64_t run) {
    return run / shape->groups * shape->stride + run % shape->groups * shape->width;
}

KERNEL(rmsnorm) {
    const int64_t width = args->shape.width;
    for (int64_t run = 0; run < args->shape.rows * args->shape.groups; run++) {
        int64_t at = run_start(&args->shape, run);
        double squares = 0;
        for (int64_t j = 0; j < width; j++)
            squares += (double)args->x[at + j] * args->x[at + j];
        double inverse = 1 / sqrt(squares / (double)width + args->epsilon);
        args->inverse_rms[run] = (float)inverse;
        for (int64_t j = 0; j < width; j++)
            args->out[at + j] = (float)(args->x[at + j] * inverse * args->weight[j]);
    }
}

KERNEL(rmsnorm_grad) {
    const int64_t width = args->shape.width, runs = args->shape.rows * args->shape.groups;
    for (int64_t j = 0; j < width; j++) {
        double sum = args->weight_grad[j];
        for (int64_t run = 0; run < runs; run++) {
            int64_t at = run_start(&args->shape, run) + j;
            sum += (double)args->out_grad[at] * args->x[at] * args->inverse_rms[run];
        }
        args->weight_grad[j] = (float)sum;
    }
    for (int64_t run = 0; run < runs; run++) {
        int64_t at = run_start(&args->shape, run);
        double inverse = args->inverse_rms[run], along = 0;
        for (int64_t j = 0; j < width; j++)
            along += (double)args->out_grad[at + j] * args->weight[j] * args->x[at + j] * inverse / (double)width;
        for (int64_t j = 0; j < width; j++) {
            double grad =
                inverse * ((double)args->out_grad[at + j] * args->weight[j] - args->x[at + j] * inverse * along);
            args->x_grad[at + j] = (float)(grad + (args->accumulate ? args->x_grad[at + j] : 0));
        }
    }
}
