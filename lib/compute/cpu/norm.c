#include "compute/cpu/cpu.h"

static norm_statistics run_statistics(const float *x, const norm_shape *shape, float epsilon) {
    vec sum = {0}, squares = {0};
    if (shape->centred)
        LANEWISE(shape->width, sum += vec_load(x + i, n););
    float mean = vec_sum(sum) / (float)shape->width;
    LANEWISE(shape->width, {
        vec centred = vec_only(vec_load(x + i, n) - mean, n);
        squares = vec_fma(centred, centred, squares);
    });
    return (norm_statistics){mean, 1 / sqrtf(vec_sum(squares) / (float)shape->width + epsilon)};
}

INLINE vec normalized(const float *x, norm_statistics of, int64_t n) {
    return (vec_load(x, n) - of.mean) * of.inverse_deviation;
}

KERNEL(normalize) {
    const norm_shape shape = args->shape;
#pragma omp parallel for num_threads(threads_for(on, shape.rows *shape.groups *shape.width))
    for (int64_t r = 0; r < shape.rows; r++) {
        for (int64_t group = 0; group < shape.groups; group++) {
            const float *x = args->x + r * shape.stride + group * shape.width, *weight = args->weight;
            float *out = args->out + (x - args->x);
            norm_statistics of = args->statistics[r * shape.groups + group] = run_statistics(x, &shape, args->epsilon);
            LANEWISE(shape.width, vec_store(out + i, normalized(x + i, of, n) * vec_load(weight + i, n), n););
            if (args->bias)
                row_add(out, out, args->bias, shape.width);
        }
    }
}

static void run_grad(const normalize_grad_args *args, int64_t at, norm_statistics of, float *weight_grad) {
    const float *x = args->x + at, *out_grad = args->out_grad + at, *weight = args->weight;
    float *x_grad = args->x_grad + at;
    const int64_t width = args->shape.width;
    const bool accumulate = args->accumulate;
    vec along = {0}, sum = {0};
    LANEWISE(width, {
        vec product = vec_load(out_grad + i, n) * normalized(x + i, of, n);
        along = vec_fma(product, vec_load(weight + i, n), along);
        sum = vec_fma(vec_load(out_grad + i, n), vec_load(weight + i, n), sum);
        vec_store(weight_grad + i, vec_load(weight_grad + i, n) + product, n);
    });
    float pull = vec_sum(along) / (float)width, mean = args->shape.centred ? vec_sum(sum) / (float)width : 0;
    LANEWISE(width, {
        vec grad = vec_load(out_grad + i, n) * vec_load(weight + i, n) - mean - normalized(x + i, of, n) * pull;
        grad *= of.inverse_deviation;
        vec_store(x_grad + i, accumulate ? grad + vec_load(x_grad + i, n) : grad, n);
    });
}

KERNEL(normalize_grad) {
    const norm_shape shape = args->shape;
#pragma omp parallel for num_threads(threads_for(on, shape.rows *shape.groups *shape.width))
    for (int64_t part = 0; part < SUM_PARTS; part++) {
        float *sums = memset(args->workspace + part * shape.width, 0, (size_t)shape.width * sizeof(float));
        for (int64_t r = part_start(shape.rows, part, SUM_PARTS); r < part_start(shape.rows, part + 1, SUM_PARTS); r++)
            for (int64_t group = 0; group < shape.groups; group++)
                run_grad(args, r * shape.stride + group * shape.width, args->statistics[r * shape.groups + group],
                         sums);
    }
    if (args->weight_grad)
        LAUNCH(on, column_sum, .rows = SUM_PARTS, .width = shape.width, .x = args->workspace, .factor = args->factor,
               .out = args->weight_grad);
}
