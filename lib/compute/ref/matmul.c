#include "compute/ref/ref.h"

static double element(const matmul_operand *matrix, int64_t row, int64_t column) {
    return matrix->data[matrix->transposed ? column * matrix->stride + row : row * matrix->stride + column];
}

KERNEL(matmul) {
    for (int64_t i = 0; i < args->m; i++) {
        for (int64_t j = 0; j < args->n; j++) {
            double sum = (args->addend ? (double)args->addend[i * args->n + j] : 0) + (args->bias ? args->bias[j] : 0);
            for (int64_t p = 0; p < args->k; p++)
                sum += element(&args->a, i, p) * element(&args->b, p, j);
            args->out[i * args->n + j] = (float)sum;
        }
    }
}
