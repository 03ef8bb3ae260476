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

/* What the normalised values are multiplied by. */
INLINE vec gain(const float *weight, float offset, int64_t i, int64_t n) {
    return weight ? vec_load(weight + i, n) + offset : vec_of(1);
}

KERNEL(norm_sums) {
    const norm_shape shape = args->shape;
#pragma omp parallel for num_threads(threads_for(on, shape.rows *shape.groups *shape.width))
    for (int64_t run = 0; run < shape.rows * shape.groups; run++) {
        const int64_t at = run / shape.groups * shape.stride + run % shape.groups * shape.width;
        vec sum = {0};
        LANEWISE(shape.width, {
            const vec x = vec_load(args->x + at + i, n);
            sum = vec_fma(
                x, args->out_grad ? vec_load(args->out_grad + at + i, n) * gain(args->weight, shape.offset, i, n) : x,
                sum);
        });
        args->out[run] = vec_sum(sum);
    }
}

static void normalize_run(const normalize_args *args, int64_t at, int64_t run) {
    const float *x = args->x + at, *weight = args->weight, offset = args->shape.offset;
    float *out = args->out + at;
    const int64_t width = args->shape.width;
    const norm_statistics of =
        args->whole.sums
            ? (norm_statistics){0, 1 / sqrtf(args->whole.sums[run] / (float)args->whole.width + args->epsilon)}
            : run_statistics(x, &args->shape, args->epsilon);
    args->statistics[run] = of;
    LANEWISE(width, vec_store(out + i, normalized(x + i, of, n) * gain(weight, offset, i, n), n););
    if (args->bias)
        row_add(out, out, args->bias, width);
    if (args->addend)
        row_add(out, out, args->addend + at, width);
}

KERNEL(normalize) {
    const norm_shape shape = args->shape;
#pragma omp parallel for num_threads(threads_for(on, shape.rows *shape.groups *shape.width))
    for (int64_t r = 0; r < shape.rows; r++)
        for (int64_t group = 0; group < shape.groups; group++)
            normalize_run(args, r * shape.stride + group * shape.width, r * shape.groups + group);
}

static void run_grad(const normalize_grad_args *args, int64_t at, int64_t run, float *weight_grad) {
    const float *x = args->x + at, *out_grad = args->out_grad + at, *weight = args->weight, offset = args->shape.offset;
    float *x_grad = args->x_grad + at;
    const norm_statistics of = args->statistics[run];
    const int64_t width = args->shape.width;
    const bool accumulate = args->accumulate;
    vec along = {0}, sum = {0};
    LANEWISE(width, {
        const vec product = vec_load(out_grad + i, n) * normalized(x + i, of, n), factor = gain(weight, offset, i, n);
        along = vec_fma(product, factor, along);
        sum = vec_fma(vec_load(out_grad + i, n), factor, sum);
        vec_store(weight_grad + i, vec_load(weight_grad + i, n) + product, n);
    });
    const float pull = args->whole.sums ? args->whole.sums[run] * of.inverse_deviation / (float)args->whole.width
                                        : vec_sum(along) / (float)width;
    const float mean = args->shape.centred ? vec_sum(sum) / (float)width : 0;
    LANEWISE(width, {
        vec grad = vec_load(out_grad + i, n) * gain(weight, offset, i, n) - mean - normalized(x + i, of, n) * pull;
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
                run_grad(args, r * shape.stride + group * shape.width, r * shape.groups + group, sums);
    }
    if (args->weight_grad)
        LAUNCH(on, column_sum, .rows = SUM_PARTS, .width = shape.width, .x = args->workspace, .factor = args->factor,
               .out = args->weight_grad);
}
