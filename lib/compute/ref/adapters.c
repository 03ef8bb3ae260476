#include "compute/ref/ref.h"

KERNEL(load_values) {
    dtype_widen(args->type, args->values, args->out, args->count);
}

KERNEL(dora_scales) {
    const int64_t rank = args->rank;
    for (int64_t j = 0; j < args->outputs; j++) {
        double square = args->squares[j];
        for (int64_t r = 0; r < rank; r++) {
            double gram_up = 0;
            for (int64_t q = 0; q < rank; q++)
                gram_up += (double)args->gram[r * rank + q] * ref_load(args->up, args->up_type, j * rank + q);
            square += (double)args->scale * ref_load(args->up, args->up_type, j * rank + r) *
                      (2.0 * args->cross[r * args->outputs + j] + args->scale * gram_up);
        }
        args->inverse_norms[j] = square <= 0 ? 0 : (float)(1 / sqrt(square));
        args->scales[j] = args->magnitudes[j] * args->inverse_norms[j];
    }
}

KERNEL(scale_columns) {
    for (int64_t r = 0; r < args->rows; r++) {
        for (int64_t j = 0; j < args->width; j++) {
            const int64_t at = r * args->stride + j;
            const double scale = (double)args->shift + (args->scales ? args->scales[j] : 0);
            ((float *)args->out)[at] =
                (float)(scale * args->x[at] + (args->bias ? args->bias[j] : 0) + (args->addend ? args->addend[at] : 0));
        }
    }
}

KERNEL(column_dots) {
    for (int64_t j = 0; j < args->width; j++) {
        double sum = 0;
        for (int64_t r = 0; r < args->rows; r++)
            sum += (double)args->a[r * args->stride + j] * args->b[r * args->stride + j];
        args->out[j] += (float)(sum * args->weights[j] * args->factor);
    }
}

KERNEL(gather_columns) {
    for (int64_t r = 0; r < args->rows; r++) {
        const int64_t place = held_place(args->held, args->index[r]);
        for (int64_t j = 0; j < args->width; j++)
            args->out[r * args->width + j] =
                place < 0 ? 0 : ref_load(args->table, args->table_type, j * args->held.count + place);
    }
}

KERNEL(scatter_columns) {
    for (int64_t r = 0; r < args->rows; r++) {
        const int64_t place = held_place(args->held, args->index[r]);
        for (int64_t j = 0; place >= 0 && args->index[r] != args->skipped && j < args->width; j++)
            args->table[j * args->held.count + place] += args->factor * args->x[r * args->width + j];
    }
}

KERNEL(replace_rows) {
    for (int64_t r = 0; r < args->rows; r++) {
        const int32_t place = args->places[r] = args->index[r] < 0 ? -1 : args->slots[args->index[r]];
        if (place >= 0)
            dtype_widen_range(args->table_type, args->table, place * args->width, args->width,
                              args->out + r * args->width);
    }
}

KERNEL(move_columns) {
    for (int64_t r = 0; r < args->rows; r++) {
        for (int64_t i = 0; i < args->count; i++) {
            const int64_t place = held_place(args->held, args->ids[i]);
            float *few = args->few + r * args->count + i, *row = args->all + r * args->stride;
            if (args->takes)
                *few = place < 0 ? 0 : row[place];
            if (place >= 0)
                row[place] = args->takes ? 0 : *few;
        }
    }
}
