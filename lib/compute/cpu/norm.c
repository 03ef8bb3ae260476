#include "compute/cpu/cpu.h"

KERNEL(rmsnorm) {
    const norm_shape shape = args->shape;
#pragma omp parallel for num_threads(threads_for(on, shape.rows *shape.groups *shape.width))
    for (int64_t r = 0; r < shape.rows; r++) {
        for (int64_t group = 0; group < shape.groups; group++) {
            const float *x = args->x + r * shape.stride + group * shape.width, *weight = args->weight;
            float *out = args->out + (x - args->x);
            float inverse = 1 / sqrtf(row_dot(x, x, shape.width) / (float)shape.width + args->epsilon);
            args->inverse_rms[r * shape.groups + group] = inverse;
            LANEWISE(shape.width, vec_store(out + i, vec_load(x + i, n) * inverse * vec_load(weight + i, n), n););
        }
    }
}

static void run_grad(const rmsnorm_grad_args *args, int64_t at, float inverse, float *weight_grad) {
    const float *x = args->x + at, *out_grad = args->out_grad + at, *weight = args->weight;
    float *x_grad = args->x_grad + at;
    const int64_t width = args->shape.width;
    const bool accumulate = args->accumulate;
    vec along = {0};
    LANEWISE(width, {
        vec product = vec_load(out_grad + i, n) * vec_load(x + i, n) * inverse;
        along = vec_fma(product, vec_load(weight + i, n), along);
        vec_store(weight_grad + i, vec_load(weight_grad + i, n) + product, n);
    });
    float pull = vec_sum(along) * inverse / (float)width;
    LANEWISE(width, {
        vec grad = (vec_load(out_grad + i, n) * vec_load(weight + i, n) - vec_load(x + i, n) * pull) * inverse;
        vec_store(x_grad + i, accumulate ? grad + vec_load(x_grad + i, n) : grad, n);
    });
}

KERNEL(rmsnorm_grad) {
    const norm_shape shape = args->shape;
#pragma omp parallel for num_threads(threads_for(on, shape.rows *shape.groups *shape.width))
    for (int64_t part = 0; part < SUM_PARTS; part++) {
        float *sums = memset(args->workspace + part * shape.width, 0, (size_t)shape.width * sizeof(float));
        for (int64_t r = part_start(shape.rows, part, SUM_PARTS); r < part_start(shape.rows, part + 1, SUM_PARTS); r++)
            for (int64_t group = 0; group < shape.groups; group++)
                run_grad(args, r * shape.stride + group * shape.width, args->inverse_rms[r * shape.groups + group],
                         sums);
    }
    LAUNCH(on, column_sum, .rows = SUM_PARTS, .width = shape.width, .x = args->workspace, .out = args->weight_grad);
}
