#include "compute/ref/ref.h"

/* A run is one head of one row. */
static int64_t gates_start(const gated_heads *of, int64_t run) {
    return run / of->heads * of->gate_stride + run % of->heads * of->width;
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

KERNEL(gated_norm) {
    const gated_heads *of = &args->of;
    for (int64_t run = 0; run < of->rows * of->heads; run++) {
        const float *x = of->x + run * of->width, *gates = of->gates + gates_start(of, run);
        double squares = 0;
        for (int64_t j = 0; j < of->width; j++)
            squares += (double)x[j] * x[j];
        const double inverse_rms = 1 / sqrt(squares / (double)of->width + args->epsilon);
        of->inverse_rms[run] = (float)inverse_rms;
        for (int64_t j = 0; j < of->width; j++)
            args->out[run * of->width + j] = (float)(x[j] * inverse_rms * of->weight[j] * gates[j] * sigmoid(gates[j]));
    }
}

static void add_weight_grad(const gated_norm_grad_args *args) {
    const gated_heads *of = &args->of;
    for (int64_t j = 0; j < of->width; j++) {
        double sum = 0;
        for (int64_t run = 0; run < of->rows * of->heads; run++) {
            const double gate = of->gates[gates_start(of, run) + j];
            sum += args->grad[run * of->width + j] * gate * sigmoid(gate) * of->x[run * of->width + j] *
                   of->inverse_rms[run];
        }
        args->weight_grad[j] += (float)(args->factor * sum);
    }
}

KERNEL(gated_norm_grad) {
    const gated_heads *of = &args->of;
    if (args->weight_grad)
        add_weight_grad(args);
    for (int64_t run = 0; run < of->rows * of->heads; run++) {
        const float *x = of->x + run * of->width, *gates = of->gates + gates_start(of, run);
        float *grad = args->grad + run * of->width, *gates_grad = args->gates_grad + gates_start(of, run);
        const double inverse_rms = of->inverse_rms[run];
        double along = 0;
        for (int64_t j = 0; j < of->width; j++)
            along += x[j] * inverse_rms * grad[j] * of->weight[j] * gates[j] * sigmoid(gates[j]);
        for (int64_t j = 0; j < of->width; j++) {
            const double open = sigmoid(gates[j]), passed = open * grad[j] * of->weight[j], unit = x[j] * inverse_rms;
            gates_grad[j] = (float)(passed * unit * (1 + gates[j] * (1 - open)));
            grad[j] = (float)((passed * gates[j] - unit * along / (double)of->width) * inverse_rms);
        }
    }
}
