#include "compute/cpu/cpu.h"

KERNEL(gated_norm) {
    const gated_heads of = args->of;
#pragma omp parallel for num_threads(threads_for(on, of.rows *of.heads *of.width))
    for (int64_t r = 0; r < of.rows; r++) {
        for (int64_t head = 0; head < of.heads; head++) {
            const int64_t run = r * of.heads + head;
            const float *x = of.x + run * of.width, *gates = of.gates + r * of.gate_stride + head * of.width;
            float *out = args->out + run * of.width;
            const float inverse_rms = 1 / sqrtf(row_dot(x, x, of.width) / (float)of.width + args->epsilon);
            of.inverse_rms[run] = inverse_rms;
            LANEWISE(of.width, {
                const vec gate = vec_load(gates + i, n), scaled = vec_load(x + i, n) * inverse_rms;
                vec_store(out + i, scaled * vec_load(of.weight + i, n) * (gate / (1 + vec_exp(-gate))), n);
            });
        }
    }
}

static void head_grad(const gated_norm_grad_args *args, int64_t row, int64_t head, float *weight_grad) {
    const gated_heads of = args->of;
    const int64_t run = row * of.heads + head, gates_at = row * of.gate_stride + head * of.width;
    const float *x = of.x + run * of.width, inverse_rms = of.inverse_rms[run];
    float *grad = args->grad + run * of.width, *gates_grad = args->gates_grad + gates_at;
    vec along = {0};
    LANEWISE(of.width, {
        const vec gate = vec_load(of.gates + gates_at + i, n), open = 1 / (1 + vec_exp(-gate));
        const vec unit = vec_load(x + i, n) * inverse_rms, weight = vec_load(of.weight + i, n);
        const vec passed = vec_load(grad + i, n) * open, gated = passed * gate, weighted = gated * weight;
        vec_store(gates_grad + i, passed * weight * unit * vec_fma(gate, 1 - open, vec_of(1)), n);
        vec_store(weight_grad + i, vec_fma(gated, unit, vec_load(weight_grad + i, n)), n);
        vec_store(grad + i, weighted, n);
        along = vec_fma(weighted, unit, along);
    });
    const float pull = vec_sum(along) / (float)of.width * inverse_rms;
    LANEWISE(of.width, vec_store(grad + i, (vec_load(grad + i, n) - vec_load(x + i, n) * pull) * inverse_rms, n););
}

KERNEL(gated_norm_grad) {
    const gated_heads of = args->of;
#pragma omp parallel for num_threads(threads_for(on, of.rows *of.heads *of.width))
    for (int64_t part = 0; part < SUM_PARTS; part++) {
        float *sums = memset(args->workspace + part * of.width, 0, (size_t)of.width * sizeof(float));
        for (int64_t r = part_start(of.rows, part, SUM_PARTS); r < part_start(of.rows, part + 1, SUM_PARTS); r++)
            for (int64_t head = 0; head < of.heads; head++)
                head_grad(args, r, head, sums);
    }
    if (args->weight_grad)
        LAUNCH(on, column_sum, .rows = SUM_PARTS, .width = of.width, .x = args->workspace, .factor = args->factor,
               .out = args->weight_grad);
}
