#include "compute/cpu/cpu.h"

KERNEL(dora_scales) {
    const int64_t rank = args->rank;
    CHECK(rank <= THREAD_WORKSPACE_FLOATS);
#pragma omp parallel for num_threads(threads_for(on, args->outputs *rank *rank))
    for (int64_t j = 0; j < args->outputs; j++) {
        float *up = on->workspace + (int64_t)omp_get_thread_num() * THREAD_WORKSPACE_FLOATS, change = 0;
        LANEWISE(
            rank,
            vec_store(up + i, vec_load_typed(args->up_type, typed_at(args->up_type, args->up, j * rank + i), n), n););
        for (int64_t r = 0; r < rank; r++)
            change += up[r] *
                      (2 * args->cross[r * args->outputs + j] + args->scale * row_dot(args->gram + r * rank, up, rank));
        const float square = args->squares[j] + args->scale * change;
        args->inverse_norms[j] = square <= 0 ? 0 : 1 / sqrtf(square);
        args->scales[j] = args->magnitudes[j] * args->inverse_norms[j];
    }
}

KERNEL(scale_columns) {
    const scale_columns_args a = *args; /* a copy, which the stores cannot alias */
#pragma omp parallel for num_threads(threads_for(on, a.rows *a.width)) firstprivate(a)
    for (int64_t r = 0; r < a.rows; r++)
        LANEWISE(a.width, {
            const int64_t at = r * a.stride + i;
            vec value = vec_load(a.x + at, n) * (a.scales ? vec_load(a.scales + i, n) + a.shift : vec_of(a.shift));
            if (a.bias)
                value += vec_load(a.bias + i, n);
            vec_store((float *)a.out + at, a.addend ? value + vec_load(a.addend + at, n) : value, n);
        });
}

/* Split by columns, so each sum is added in the order of the rows. */
KERNEL(column_dots) {
    enum { BAND = 64 };
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t left = 0; left < args->width; left += BAND) {
        float sums[BAND] = {0};
        const int64_t columns = MIN(BAND, args->width - left);
        for (int64_t at = left; at < args->rows * args->stride; at += args->stride)
            LANEWISE(columns, vec_store(sums + i,
                                        vec_fma(vec_load(args->a + at + i, n), vec_load(args->b + at + i, n),
                                                vec_load(sums + i, n)),
                                        n););
        for (int64_t j = 0; j < columns; j++)
            args->out[left + j] += sums[j] * args->weights[left + j] * args->factor;
    }
}

/* The rest only copy, and no more than a few elements for each token. */

KERNEL(load_values) {
    ref_kernels.load_values(on, args);
}

KERNEL(gather_columns) {
    ref_kernels.gather_columns(on, args);
}

KERNEL(scatter_columns) {
    ref_kernels.scatter_columns(on, args);
}

KERNEL(replace_rows) {
    ref_kernels.replace_rows(on, args);
}

KERNEL(move_columns) {
    ref_kernels.move_columns(on, args);
}
