/* A task takes a band of channels down all the rows. So a channel's sums have the rows' order, whatever the bands. */
#include "compute/cpu/cpu.h"

enum { WIDEST_BAND = 512, PREFETCHED_ROWS = 4 };

typedef struct {
    causal_convolution of; /* with its arrays moved on to the band's first channel */
    int64_t first, width;
    float weights[MOST_TAPS][WIDEST_BAND]; /* by how many rows back the input lies */
    float inputs[MOST_TAPS][WIDEST_BAND];  /* x times its gate, of the latest rows */
} band;

/* Where a row lies in an array of the latest rows. */
INLINE size_t ring(int64_t row) {
    return (size_t)row % MOST_TAPS;
}

static int64_t band_width(const device *on, const causal_convolution *of) {
    const int64_t threads = threads_for(on, of->rows * of->channels);
    const int64_t bands = round_up(divide_up(of->channels, WIDEST_BAND), threads);
    return round_up(divide_up(of->channels, bands), LINE_FLOATS);
}

static void take_input(band *b, int64_t row) {
    const float *x = b->of.x + row * b->of.stride;
    const float *gate = b->of.in_gate ? b->of.in_gate + row * b->of.stride : NULL;
    float *to = b->inputs[ring(row)];
    if (row + PREFETCHED_ROWS < b->of.rows)
        row_prefetch(x + PREFETCHED_ROWS * b->of.stride, b->width);
    LANEWISE(b->width, vec_store(to + i, gate ? vec_load(x + i, n) * vec_load(gate + i, n) : vec_load(x + i, n), n););
}

/* How many inputs the row's sum has. */
INLINE int64_t taps_of_row(const band *b, int64_t row) {
    return MIN(b->of.taps, b->of.positions[row] + 1);
}

static void begin_band(band *b, const causal_convolution *of, int64_t first, int64_t width) {
    b->of = *of, b->first = first, b->width = MIN(width, of->channels - first);
    b->of.x += first;
    b->of.in_gate = of->in_gate ? of->in_gate + first : NULL;
    b->of.out_gate = of->out_gate ? of->out_gate + first : NULL;
    b->of.bias = of->bias ? of->bias + first : NULL;
    float stored[WIDEST_BAND * MOST_TAPS];
    dtype_widen_range(of->weight_type, of->weight, first * of->taps, b->width * of->taps, stored);
    for (int64_t back = 0; back < of->taps; back++)
        for (int64_t c = 0; c < b->width; c++)
            b->weights[back][c] = stored[(c + 1) * of->taps - 1 - back];
    for (int64_t back = 1; back < taps_of_row(b, 0); back++)
        take_input(b, -back);
}

INLINE vec sum_at(const band *b, int64_t row, int64_t taps, int64_t i, int64_t n) {
    vec sum = b->of.bias ? vec_load(b->of.bias + i, n) : vec_of(0);
    for (int64_t back = 0; back < taps; back++)
        sum = vec_fma(vec_load(b->weights[back] + i, n), vec_load(b->inputs[ring(row - back)] + i, n), sum);
    return sum;
}

static void convolve_row(const band *b, int64_t row, float *out) {
    const float *gate = b->of.out_gate ? b->of.out_gate + row * b->of.stride : NULL;
    const int64_t taps = taps_of_row(b, row);
    const bool silu = b->of.silu;
    LANEWISE(b->width, {
        const vec sum = sum_at(b, row, taps, i, n), result = silu ? sum / (1 + vec_exp(-sum)) : sum;
        vec_store(out + i, gate ? result * vec_load(gate + i, n) : result, n);
    });
}

KERNEL(causal_convolve) {
    const causal_convolution *of = &args->of;
    const int64_t width = band_width(on, of);
#pragma omp parallel for num_threads(threads_for(on, of->rows * of->channels))
    for (int64_t first = 0; first < of->channels; first += width) {
        band b;
        begin_band(&b, of, first, width);
        for (int64_t row = 0; row < of->rows; row++) {
            take_input(&b, row);
            convolve_row(&b, row, args->out + row * of->channels + first);
        }
    }
}

typedef struct {
    float inputs[MOST_TAPS][WIDEST_BAND]; /* of the latest rows, to which the next ones still add */
    float weights[MOST_TAPS][WIDEST_BAND], bias[WIDEST_BAND];
} band_grads;

/* Passes the row's gradient on to its inputs and to the weights. */
static void spread_row(const causal_convolve_grad_args *args, const band *b, int64_t row, band_grads *grads) {
    const float *out_grad = args->out_grad + row * b->of.channels + b->first;
    const int64_t taps = taps_of_row(b, row), at = row * b->of.stride;
    const bool silu = b->of.silu;
    memset(grads->inputs[ring(row)], 0, (size_t)b->width * sizeof(float));
    LANEWISE(b->width, {
        const vec sum = sum_at(b, row, taps, i, n), open = silu ? 1 / (1 + vec_exp(-sum)) : vec_of(1);
        vec grad = vec_load(out_grad + i, n) * open;
        if (b->of.out_gate) {
            vec_store(args->out_gate_grad + at + b->first + i, grad * sum, n);
            grad *= vec_load(b->of.out_gate + at + i, n);
        }
        if (silu)
            grad *= vec_fma(sum, 1 - open, vec_of(1));
        vec_store(grads->bias + i, vec_load(grads->bias + i, n) + grad, n);
        for (int64_t back = 0; back < taps; back++) {
            float *weight = grads->weights[back] + i, *input = grads->inputs[ring(row - back)] + i;
            vec_store(weight, vec_fma(grad, vec_load(b->inputs[ring(row - back)] + i, n), vec_load(weight, n)), n);
            vec_store(input, vec_fma(grad, vec_load(b->weights[back] + i, n), vec_load(input, n)), n);
        }
    });
}

static void finish_row(const causal_convolve_grad_args *args, const band *b, int64_t row, const band_grads *grads) {
    const int64_t at = row * b->of.stride;
    LANEWISE(b->width, {
        vec grad = vec_load(grads->inputs[ring(row)] + i, n);
        if (b->of.in_gate) {
            vec_store(args->in_gate_grad + at + b->first + i, grad * vec_load(b->of.x + at + i, n), n);
            grad *= vec_load(b->of.in_gate + at + i, n);
        }
        vec_store(args->x_grad + at + b->first + i, grad, n);
    });
}

static void add_parameter_grads(const causal_convolve_grad_args *args, const band *b, const band_grads *grads) {
    const int64_t taps = b->of.taps;
    for (int64_t c = 0; args->weight_grad && c < b->width; c++)
        for (int64_t back = 0; back < taps; back++)
            args->weight_grad[(b->first + c + 1) * taps - 1 - back] += args->factor * grads->weights[back][c];
    if (args->bias_grad)
        row_add_scaled(args->bias_grad + b->first, grads->bias, args->factor, b->width);
}

KERNEL(causal_convolve_grad) {
    const causal_convolution *of = &args->of;
    const int64_t width = band_width(on, of), lag = of->taps - 1;
#pragma omp parallel for num_threads(threads_for(on, of->rows * of->channels))
    for (int64_t first = 0; first < of->channels; first += width) {
        band b;
        band_grads grads = {0};
        begin_band(&b, of, first, width);
        for (int64_t row = 0; row < of->rows + lag; row++) {
            if (row < of->rows) {
                take_input(&b, row);
                spread_row(args, &b, row, &grads);
            }
            if (row >= lag)
                finish_row(args, &b, row - lag, &grads);
        }
        add_parameter_grads(args, &b, &grads);
    }
}
