#include "compute/ref/ref.h"

static double factor_at(const causal_convolution *of, const float *gate, int64_t row, int64_t channel) {
    return gate ? gate[row * of->stride + channel] : 1;
}

static double input_at(const causal_convolution *of, int64_t row, int64_t channel) {
    return of->x[row * of->stride + channel] * factor_at(of, of->in_gate, row, channel);
}

/* Of the input that lies `back` rows earlier. */
static int64_t tap_index(const causal_convolution *of, int64_t channel, int64_t back) {
    return (channel + 1) * of->taps - 1 - back;
}

static double weight_at(const causal_convolution *of, int64_t channel, int64_t back) {
    return ref_load(of->weight, of->weight_type, tap_index(of, channel, back));
}

static double sum_at(const causal_convolution *of, int64_t row, int64_t channel) {
    double sum = of->bias ? of->bias[channel] : 0;
    for (int64_t back = 0; back < of->taps && back <= of->positions[row]; back++)
        sum += weight_at(of, channel, back) * input_at(of, row - back, channel);
    return sum;
}

static double activated(const causal_convolution *of, double sum) {
    return of->silu ? sum / (1 + exp(-sum)) : sum;
}

KERNEL(causal_convolve) {
    const causal_convolution *of = &args->of;
    for (int64_t r = 0; r < of->rows; r++)
        for (int64_t c = 0; c < of->channels; c++)
            args->out[r * of->channels + c] =
                (float)(activated(of, sum_at(of, r, c)) * factor_at(of, of->out_gate, r, c));
}

static double sum_grad_at(const causal_convolve_grad_args *args, int64_t row, int64_t channel) {
    const causal_convolution *of = &args->of;
    const double sum = sum_at(of, row, channel), sigmoid = 1 / (1 + exp(-sum));
    const double slope = of->silu ? sigmoid * (1 + sum * (1 - sigmoid)) : 1;
    return args->out_grad[row * of->channels + channel] * factor_at(of, of->out_gate, row, channel) * slope;
}

static void write_input_grads(const causal_convolve_grad_args *args, int64_t r, int64_t c) {
    const causal_convolution *of = &args->of;
    const int64_t at = r * of->stride + c;
    double grad = 0;
    for (int64_t ahead = 0; ahead < of->taps && r + ahead < of->rows && ahead <= of->positions[r + ahead]; ahead++)
        grad += weight_at(of, c, ahead) * sum_grad_at(args, r + ahead, c);
    args->x_grad[at] = (float)(grad * factor_at(of, of->in_gate, r, c));
    if (of->in_gate)
        args->in_gate_grad[at] = (float)(grad * of->x[at]);
    if (of->out_gate)
        args->out_gate_grad[at] = (float)(args->out_grad[r * of->channels + c] * activated(of, sum_at(of, r, c)));
}

KERNEL(causal_convolve_grad) {
    const causal_convolution *of = &args->of;
    for (int64_t c = 0; c < of->channels; c++) {
        double weight_sums[MOST_TAPS] = {0}, bias_sum = 0;
        for (int64_t r = 0; r < of->rows; r++) {
            const double grad = sum_grad_at(args, r, c);
            bias_sum += grad;
            for (int64_t back = 0; back < of->taps && back <= of->positions[r]; back++)
                weight_sums[back] += grad * input_at(of, r - back, c);
            write_input_grads(args, r, c);
        }
        for (int64_t back = 0; args->weight_grad && back < of->taps; back++)
            args->weight_grad[tap_index(of, c, back)] += (float)(args->factor * weight_sums[back]);
        if (args->bias_grad)
            args->bias_grad[c] += (float)(args->factor * bias_sum);
    }
}
