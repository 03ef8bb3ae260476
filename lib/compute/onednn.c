/* oneDNN's matmul, as a second opinion and for processors that the kernels in cpu/ suit badly. It orders its sums by
 * the number of threads, and keeps its own packing buffers. */
#include <dnnl.h>
#include <omp.h>
#include <string.h>

#include "compute/device.h"
#include "compute/tables.h"

void onednn_matmul(device *on, const matmul_args *args) {
    if (args->b_type != DTYPE_F32) { /* ours widens as it packs */
        avx2_kernels.matmul(on, args);
        return;
    }
    const int64_t n = args->n;
    bool preset = args->bias || (args->addend && args->addend != args->out);
#pragma omp parallel for num_threads(on->settings.threads) if (preset)
    for (int64_t row = 0; row < (preset ? args->m : 0); row++) {
        float *out = (float *)args->out + row * args->out_stride;
        const float *addend = args->addend ? (const float *)args->addend + row * args->out_stride : NULL;
        if (addend && args->bias)
            for (int64_t j = 0; j < n; j++)
                out[j] = addend[j] + args->bias[j];
        else
            memcpy(out, addend ? addend : args->bias, (size_t)n * sizeof(float));
    }
    omp_set_num_threads(on->settings.threads);
    dnnl_status_t status = dnnl_sgemm(args->a.transposed ? 'T' : 'N', args->b.transposed ? 'T' : 'N', args->m, n,
                                      args->k, args->factor, args->a.data, args->a.stride, args->b.data, args->b.stride,
                                      args->addend || args->bias ? 1 : 0, args->out, args->out_stride);
    if (status != dnnl_success)
        die("oneDNN's matmul failed with status %d", (int)status);
}
