#include <string.h>

#include "compute/ref/ref.h"

#define EACH_ROW_OF(e) for (int64_t row = args->groups.offsets[e]; row < args->groups.offsets[(e) + 1]; row++)

static double element(const expert_groups *groups, const grouped_operand *of, int64_t width, int64_t row, int64_t i) {
    return of->data[grouped_row(groups, of, row) * width + i];
}

KERNEL(grouped_matmul) {
    const int64_t n = args->n, k = args->k;
    for (int64_t e = 0; e < args->groups.experts; e++) {
        EACH_ROW_OF (e) {
            for (int64_t j = 0; j < n; j++) {
                double sum = 0;
                for (int64_t p = 0; p < k; p++)
                    sum +=
                        element(&args->groups, &args->a, k, row, p) *
                        ref_weight(on, args->b, args->b_type, e * n * k + (args->b_transposed ? j * k + p : p * n + j));
                float *out = args->out + row * n + j;
                *out = (float)(sum * args->factor + (args->accumulate ? *out : 0) +
                               (args->bias ? args->bias[e * n + j] : 0));
            }
        }
    }
}

KERNEL(grouped_weight_grad) {
    for (int64_t e = 0; e < args->groups.experts; e++) {
        for (int64_t i = 0; expert_size(&args->groups, e) && i < args->m; i++) {
            for (int64_t j = 0; j < args->n; j++) {
                double sum = 0;
                EACH_ROW_OF (e)
                    sum += element(&args->groups, &args->a, args->m, row, i) *
                           element(&args->groups, &args->b, args->n, row, j);
                float *out = args->out + (e * args->m + i) * args->n + j;
                *out = (float)(sum * args->factor + (args->overwrites ? 0 : *out));
            }
        }
    }
}

KERNEL(grouped_bias_grad) {
    for (int64_t e = 0; e < args->groups.experts; e++) {
        for (int64_t i = 0; i < args->width; i++) {
            double sum = 0;
            EACH_ROW_OF (e)
                sum += element(&args->groups, &args->x, args->width, row, i) *
                       (args->weights ? args->weights[args->groups.row_choices[row]] : 1);
            args->out[e * args->width + i] += (float)(sum * args->factor);
        }
    }
}

KERNEL(separate_experts) {
    const int64_t experts = args->groups.experts, bytes = dtype_bytes(args->type, 1);
    for (int64_t e = 0; e < experts; e++)
        for (int64_t i = 0; expert_size(&args->groups, e) && i < args->count; i++)
            memcpy((char *)args->to + (e * args->count + i) * bytes,
                   (const char *)args->from + (i * experts + e) * bytes, (size_t)bytes);
}

KERNEL(interleave_experts) {
    const int64_t experts = args->groups.experts;
    for (int64_t e = 0; e < experts; e++)
        for (int64_t i = 0; expert_size(&args->groups, e) && i < args->count; i++)
            args->to[i * experts + e] += args->from[e * args->count + i];
}
