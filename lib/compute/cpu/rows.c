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
        row_add_scaled(args->out + left, sums, args->factor, columns);
    }
}

KERNEL(add) {
    const int64_t piece = 4096;
#pragma omp parallel for num_threads(threads_for(on, args->count))
    for (int64_t at = 0; at < args->count; at += piece)
        row_add(args->out + at, args->a + at, args->b + at, MIN(piece, args->count - at));
}

KERNEL(multiply) {
    const int64_t piece = 4096;
    const float factor = multiply_factor(args);
#pragma omp parallel for num_threads(threads_for(on, args->count))
    for (int64_t at = 0; at < args->count; at += piece)
        LANEWISE(MIN(piece, args->count - at), {
            const vec scaled = factor * vec_load(args->a + at + i, n);
            const vec product = args->b ? scaled * vec_load(args->b + at + i, n) : scaled;
            vec_store(args->out + at + i, args->addend ? product + vec_load(args->addend + at + i, n) : product, n);
        });
}

KERNEL(copy_columns) {
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t r = 0; r < args->rows; r++) {
        float *to = args->out + r * copy_out_stride(args);
        if (args->x && args->accumulate)
            row_add(to, to, args->x + r * args->stride, args->width);
        else if (args->x)
            memcpy(to, args->x + r * args->stride, (size_t)args->width * sizeof(float));
        else if (!args->accumulate)
            memset(to, 0, (size_t)args->width * sizeof(float));
    }
}

KERNEL(gather_rows) {
    CHECK(dtype_is_float(args->table_type));
    const int64_t width = args->width;
#pragma omp parallel for num_threads(threads_for(on, args->rows *width))
    for (int64_t r = 0; r < args->rows; r++) {
        const int64_t index = held_place(args->held, args->index[r]);
        LANEWISE(width, {
            vec value = {0};
            if (index >= 0)
                value = vec_load_typed(args->table_type, typed_at(args->table_type, args->table, index * width + i), n);
            vec_store(args->out + r * width + i,
                      args->addend ? value + vec_load(args->addend + r * width + i, n) : value, n);
        });
    }
}

KERNEL(scatter_rows) {
#pragma omp parallel num_threads(threads_for(on, args->rows * args->width))
    {
        /* Each row of the table belongs to one thread. */
        int thread = omp_get_thread_num(), threads = omp_get_num_threads();
        for (int64_t r = 0; r < args->rows; r++) {
            int32_t index = held_place(args->held, args->index[r]);
            if (index >= 0 && index % threads == thread && args->index[r] != args->skipped)
                row_add_scaled(args->table + index * args->width, args->x + r * args->width, args->factor, args->width);
        }
    }
}

KERNEL(dropout) {
    const dropout_args a = *args; /* a copy, which the stores cannot alias */
#pragma omp parallel for num_threads(threads_for(on, a.rows *a.width)) firstprivate(a)
    for (int64_t r = 0; r < a.rows; r++) {
        const uint32_t key = dropout_row_key(&a.mask, r, 0);
        LANEWISE(a.width, {
            int64_t at = r * a.width + i;
            vec kept = vec_load(a.x + at, n) * dropout_factors(&a.mask, key, i);
            vec_store(a.out + at, a.addend ? kept + vec_load(a.addend + at, n) : kept, n);
        });
    }
}
