#include "compute/ref/ref.h"

KERNEL(column_sum) {
    for (int64_t j = 0; j < args->width; j++) {
        double sum = 0;
        for (int64_t r = 0; r < args->rows; r++)
            sum += args->x[r * args->width + j];
        args->out[j] = (float)(args->out[j] + sum * args->factor);
    }
}

KERNEL(add) {
    for (int64_t i = 0; i < args->count; i++)
        args->out[i] = args->a[i] + args->b[i];
}

KERNEL(multiply) {
    for (int64_t i = 0; i < args->count; i++) {
        const float product = multiply_factor(args) * args->a[i] * (args->b ? args->b[i] : 1);
        args->out[i] = args->addend ? product + args->addend[i] : product;
    }
}

KERNEL(copy_columns) {
    for (int64_t r = 0; r < args->rows; r++)
        for (int64_t j = 0; j < args->width; j++) {
            float *to = args->out + r * copy_out_stride(args) + j;
            const float value = args->x ? args->x[r * args->stride + j] : 0;
            *to = args->accumulate ? *to + value : value;
        }
}

KERNEL(gather_rows) {
    for (int64_t r = 0; r < args->rows; r++) {
        const int32_t place = held_place(args->held, args->index[r]);
        for (int64_t j = 0; j < args->width; j++) {
            float value = place < 0 ? 0 : ref_load(args->table, args->table_type, place * args->width + j);
            args->out[r * args->width + j] = args->addend ? value + args->addend[r * args->width + j] : value;
        }
    }
}

KERNEL(scatter_rows) {
    for (int64_t r = 0; r < args->rows; r++) {
        const int32_t place = held_place(args->held, args->index[r]);
        for (int64_t j = 0; j < args->width && place >= 0 && args->index[r] != args->skipped; j++)
            args->table[place * args->width + j] += args->x[r * args->width + j] * args->factor;
    }
}

KERNEL(dropout) {
    for (int64_t r = 0; r < args->rows; r++) {
        uint32_t key = dropout_row_key(&args->mask, r, 0);
        for (int64_t j = 0, at = r * args->width; j < args->width; j++, at++)
            args->out[at] = (float)((double)args->x[at] * dropout_factor(&args->mask, key, j) +
                                    (args->addend ? args->addend[at] : 0));
    }
}
