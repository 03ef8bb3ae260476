#include "compute/cpu/cpu.h"
#include "compute/rope_angles.h"

KERNEL(rope) {
    const int64_t half = args->width / 2, rows_ahead = 2;
    const float turn = args->reverse ? -1 : 1;
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->heads * args->width))
    for (int64_t r = 0; r < args->rows; r++) {
        const float *angles = rope_angles(args, r);
        for (int64_t head = 0; head < args->heads; head++) {
            float *x = args->x + r * args->stride + head * args->head_width;
            if (r + rows_ahead < args->rows)
                row_prefetch(x + rows_ahead * args->stride, args->width);
            LANEWISE(half, {
                vec cosine = vec_load(angles + i, n), sine = vec_load(angles + half + i, n) * turn;
                vec first = vec_load(x + i, n), second = vec_load(x + half + i, n);
                vec_store(x + i, first * cosine - second * sine, n);
                vec_store(x + half + i, second * cosine + first * sine, n);
            });
        }
    }
}
