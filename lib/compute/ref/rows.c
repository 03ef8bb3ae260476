#include "compute/ref/ref.h"

KERNEL(column_sum) {
    for (int64_t j = 0; j < args->width; j++) {
        double sum = args->out[j];
        for (int64_t r = 0; r < args->rows; r++)
            sum += args->x[r * args->width + j];
        args->out[j] = (float)sum;
    }
}

KERNEL(add) {
    for (int64_t i = 0; i < args->count; i++)
        args->out[i] = args->a[i] + args->b[i];
}

KERNEL(copy_columns) {
    for (int64_t r = 0; r < args->rows; r++)
        for (int64_t j = 0; j < args->width; j++)
            args->out[r * args->stride + j] = args->x[r * args->stride + j];
}

KERNEL(gather_rows) {
    for (int64_t r = 0; r < args->rows; r++)
        for (int64_t j = 0; j < args->width; j++)
            args->out[r * args->width + j] = args->table[args->index[r] * args->width + j];
}

KERNEL(scatter_rows) {
    for (int64_t r = 0; r < args->rows; r++)
        for (int64_t j = 0; j < args->width && args->index[r] != args->skipped; j++)
            args->table[args->index[r] * args->width + j] += args->x[r * args->width + j];
}
