#include "compute/cpu/cpu.h"

/* Sums down columns are split by columns, so each is added in the order of the rows. */
enum { COLUMN_BAND = 64 };

KERNEL(column_sum) {
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t left = 0; left < args->width; left += COLUMN_BAND) {
        float sums[COLUMN_BAND] = {0};
        int64_t columns = MIN(COLUMN_BAND, args->width - left);
        for (int64_t r = 0; r < args->rows; r++)
            row_add(sums, sums, args->x + r * args->width + left, columns);
        row_add(args->out + left, args->out + left, sums, columns);
    }
}

KERNEL(add) {
    const int64_t piece = 4096;
#pragma omp parallel for num_threads(threads_for(on, args->count))
    for (int64_t at = 0; at < args->count; at += piece)
        row_add(args->out + at, args->a + at, args->b + at, MIN(piece, args->count - at));
}

KERNEL(copy_columns) {
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t r = 0; r < args->rows; r++)
        memcpy(args->out + r * args->stride, args->x + r * args->stride, (size_t)args->width * sizeof(float));
}

KERNEL(gather_rows) {
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t r = 0; r < args->rows; r++)
        memcpy(args->out + r * args->width, args->table + args->index[r] * args->width,
               (size_t)args->width * sizeof(float));
}

KERNEL(scatter_rows) {
#pragma omp parallel num_threads(threads_for(on, args->rows * args->width))
    {
        /* Each row of the table belongs to one thread. */
        int thread = omp_get_thread_num(), team = omp_get_num_threads();
        for (int64_t r = 0; r < args->rows; r++) {
            float *to = args->table + args->index[r] * args->width;
            if (args->index[r] % team == thread && args->index[r] != args->skipped)
                row_add(to, to, args->x + r * args->width, args->width);
        }
    }
}
