#include "compute/ref/ref.h"

static double element(const device *on, const matmul_operand *matrix, dtype type, int64_t row, int64_t column) {
    return ref_weight(on, matrix->data, type,
                      matrix->transposed ? column * matrix->stride + row : row * matrix->stride + column);
}

KERNEL(matmul) {
    const float *addend = args->addend;
    float *out = args->out;
    for (int64_t i = 0; i < args->m; i++) {
        for (int64_t j = 0; j < args->n; j++) {
            double sum = 0;
            for (int64_t p = 0; p < args->k; p++)
                sum += element(on, &args->a, DTYPE_F32, i, p) * element(on, &args->b, args->b_type, p, j);
            int64_t at = i * args->out_stride + j;
            out[at] = (float)(sum * args->factor + (addend ? addend[at] : 0) + (args->bias ? args->bias[j] : 0));
        }
    }
}
