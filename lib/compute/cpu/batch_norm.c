/* Memory is the limit, so each kernel passes over its rows as few times as it can. Sums down the columns are formed in
 * parts, two for each column at once, which then add up in double. */
#include "compute/cpu/cpu.h"

static int64_t part_count(const channel_batch *of) {
    return MIN(SUM_PARTS, divide_up(of->rows, 64));
}

/* [2, width]. Those after the last part hold what is derived for each column. */
static float *part_sums(const channel_batch *of, int64_t part) {
    return of->workspace + 2 * part * of->width;
}

static double total(const channel_batch *of, int64_t which, int64_t column) {
    double sum = 0;
    for (int64_t part = 0, parts = part_count(of); part < parts; part++)
        sum += part_sums(of, part)[which * of->width + column];
    return sum;
}

static float inverse_deviation(const channel_batch *of, float epsilon, int64_t column) {
    return 1 / sqrtf(of->variance[column] + epsilon);
}

INLINE void add_to(float *sums, vec term, int64_t n) {
    vec_store(sums, vec_load(sums, n) + term, n);
}

/* Around the mean of a few rows, so that a large mean does not swallow a small variance. */
KERNEL(channel_moments) {
    const channel_batch *of = &args->of;
    const int64_t width = of->width, parts = part_count(of), samples = MIN(of->rows, 13);
    float *centre = memset(part_sums(of, SUM_PARTS), 0, (size_t)width * sizeof(float));
    for (int64_t sample = 0; sample < samples; sample++)
        row_add_scaled(centre, of->x + part_start(of->rows, sample, samples) * width, 1 / (float)samples, width);
#pragma omp parallel for num_threads(threads_for(on, of->rows *width))
    for (int64_t part = 0; part < parts; part++) {
        float *sums = memset(part_sums(of, part), 0, 2 * (size_t)width * sizeof(float));
        const float *end = of->x + part_start(of->rows, part + 1, parts) * width;
        for (const float *x = of->x + part_start(of->rows, part, parts) * width; x < end; x += width)
            LANEWISE(width, {
                const vec distance = vec_load(x + i, n) - vec_load(centre + i, n);
                add_to(sums + i, distance, n);
                add_to(sums + width + i, distance * distance, n);
            });
    }
    for (int64_t j = 0; j < width; j++) {
        const double shift = total(of, 0, j) / (double)of->rows;
        const double variance = total(of, 1, j) / (double)of->rows - shift * shift;
        channel_moments_store(args, j, (float)(centre[j] + shift), variance < 0 ? 0 : (float)variance);
    }
}

KERNEL(batch_norm) {
    const channel_batch *of = &args->of;
    const int64_t width = of->width;
    const float *mean = of->mean, *bias = args->bias;
    const vec floor = vec_of(args->rectifies ? 0 : -INFINITY);
    float *gain = part_sums(of, SUM_PARTS);
    for (int64_t j = 0; j < width; j++)
        gain[j] = args->weight[j] * inverse_deviation(of, args->epsilon, j);
#pragma omp parallel for num_threads(threads_for(on, of->rows *width))
    for (int64_t row = 0; row < of->rows; row++) {
        const float *x = of->x + row * width, *addend = args->addend ? args->addend + row * width : NULL;
        float *out = args->out + row * width;
        LANEWISE(width, {
            vec value =
                vec_fma(vec_load(x + i, n) - vec_load(mean + i, n), vec_load(gain + i, n), vec_load(bias + i, n));
            vec_store(out + i, vec_max(floor, addend ? value + vec_load(addend + i, n) : value), n);
        });
    }
}

/* Of the gradient, and of its product with the distance from the mean. */
static void mask_and_sum(const batch_norm_grad_args *args, int64_t first, int64_t end, float *sums) {
    const int64_t width = args->of.width;
    const float *mean = args->of.mean;
    memset(sums, 0, 2 * (size_t)width * sizeof(float));
    for (int64_t at = first * width; at < end * width; at += width) {
        const float *x = args->of.x + at, *rectified = args->rectified ? args->rectified + at : NULL;
        float *out_grad = args->out_grad + at;
        LANEWISE(width, {
            vec grad = vec_load(out_grad + i, n);
            if (rectified) {
                grad = (vec)((vec_load(rectified + i, n) > 0) & (vec_mask)grad);
                vec_store(out_grad + i, grad, n);
            }
            add_to(sums + i, grad, n);
            add_to(sums + width + i, grad * (vec_load(x + i, n) - vec_load(mean + i, n)), n);
        });
    }
}

KERNEL(batch_norm_grad) {
    const channel_batch *of = &args->of;
    const int64_t width = of->width, parts = part_count(of);
#pragma omp parallel for num_threads(threads_for(on, of->rows *width))
    for (int64_t part = 0; part < parts; part++)
        mask_and_sum(args, part_start(of->rows, part, parts), part_start(of->rows, part + 1, parts),
                     part_sums(of, part));
    float *gain = part_sums(of, SUM_PARTS), *mean_grad = gain + width, *pull = mean_grad + width;
    for (int64_t j = 0; j < width; j++) {
        const double inverse = inverse_deviation(of, args->epsilon, j);
        const double sum = total(of, 0, j), along = total(of, 1, j) * inverse;
        args->weight_grad[j] += (float)(along * args->factor);
        args->bias_grad[j] += (float)(sum * args->factor);
        gain[j] = (float)(args->weight[j] * inverse);
        mean_grad[j] = (float)(sum / (double)of->rows);
        pull[j] = (float)(along * inverse / (double)of->rows);
    }
    const float *mean = of->mean;
#pragma omp parallel for num_threads(threads_for(on, of->rows *width))
    for (int64_t row = 0; row < of->rows; row++) {
        const float *x = of->x + row * width, *out_grad = args->out_grad + row * width;
        float *x_grad = args->x_grad + row * width;
        LANEWISE(width, {
            const vec explained =
                vec_fma(vec_load(x + i, n) - vec_load(mean + i, n), vec_load(pull + i, n), vec_load(mean_grad + i, n));
            vec_store(x_grad + i, (vec_load(out_grad + i, n) - explained) * vec_load(gain + i, n), n);
        });
    }
}
