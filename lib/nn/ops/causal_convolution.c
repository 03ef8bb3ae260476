#include "nn/ops/mixers.h"

typedef struct {
    const causal_convolution_layer *layer;
    tensor *x, *out;
} convolution_saved;

/* Where the convolution's three inputs start in rows laid out like x, or their gradients. */
typedef struct {
    activation *x, *in_gate, *out_gate;
} input_columns;

static input_columns columns_in(const tape *t, const causal_convolution_layer *layer, activation *rows) {
    const int64_t channels = layer->weight->rows;
    if (!layer->gated)
        return (input_columns){.x = rows};
    return (input_columns){activation_at(t->device, rows, 2 * channels), rows,
                           activation_at(t->device, rows, channels)};
}

/* `values` are x's, or a copy of them. */
static causal_convolution convolution_of(const tape *t, const causal_convolution_layer *layer, const tensor *x,
                                         activation *values) {
    const input_columns inputs = columns_in(t, layer, values);
    return (causal_convolution){.rows = x->rows,
                                .channels = layer->weight->rows,
                                .taps = layer->weight->columns,
                                .stride = x->width,
                                .positions = t->rows->positions.index,
                                .x = inputs.x,
                                .in_gate = inputs.in_gate,
                                .out_gate = inputs.out_gate,
                                .weight = parameter_values(layer->weight),
                                .weight_type = layer->weight->type,
                                .bias = parameter_values(layer->bias),
                                .silu = layer->silu};
}

static void count_product(tape *t, const convolution_saved *s) {
    t->flops += 2 * (double)(s->x->rows - t->rows->fillers.tokens) * (double)parameter_elements(s->layer->weight);
}

static void convolution_backward(tape *t, const void *saved) {
    const convolution_saved *s = saved;
    const causal_convolution_layer *layer = s->layer;
    bool accumulate = false;
    const input_columns grads =
        columns_in(t, layer, layer->gated ? tape_grad(t, s->x, &accumulate) : tape_grad_by_columns(t, s->x));
    CHECK(!accumulate);
    LAUNCH(t->device, causal_convolve_grad, .of = convolution_of(t, layer, s->x, s->x->data), .out_grad = s->out->grad,
           .x_grad = grads.x, .in_gate_grad = grads.in_gate, .out_gate_grad = grads.out_gate, .factor = tape_unscale(t),
           .weight_grad = parameter_gradient(layer->weight), .bias_grad = parameter_gradient(layer->bias));
    count_product(t, s);
    if (parameter_trains(layer->weight))
        count_product(t, s);
}

static void run_convolution(tape *t, const tensor *out) {
    const tensor *x = out->recipe.x;
    LAUNCH(t->device, causal_convolve, .of = convolution_of(t, out->recipe.layer, x, x->data), .out = out->data);
}

static void copy_rows(device *on, int64_t rows, int64_t width, const activation *from, activation *to) {
    LAUNCH(on, copy_columns, .rows = rows, .width = width, .stride = width, .x = from, .out = to);
}

/* Runs on a copy of x that follows the rows of the passes before, and keeps the last rows of both for the next. */
static void run_after_history(tape *t, const convolution_saved *s) {
    device *on = t->device;
    const int64_t kept = s->layer->weight->columns - 1, width = s->x->width;
    const int64_t history_bytes = activation_bytes(on, kept * width);
    activation *history = ragged_next_cache(t->rows, on, history_bytes);
    activation *joined = device_take(on, history_bytes + s->x->bytes), *own = activation_at(on, joined, kept * width);
    copy_rows(on, kept, width, t->rows->shape.past ? history : NULL, joined);
    copy_rows(on, s->x->rows, width, s->x->data, own);
    LAUNCH(on, causal_convolve, .of = convolution_of(t, s->layer, s->x, own), .out = s->out->data);
    copy_rows(on, kept, width, activation_at(on, joined, s->x->rows * width), history);
    device_release(on, joined, history_bytes + s->x->bytes);
}

tensor *op_causal_convolution(tape *t, tensor *x, const causal_convolution_layer *layer) {
    const int64_t channels = layer->weight->rows, taps = layer->weight->columns;
    CHECK(taps <= MOST_TAPS && (layer->gated ? x->width == 3 * channels : x->width >= channels));
    tape_save(t, x);
    const convolution_saved s = {layer, x, tape_tensor(t, x->rows, channels)};
    s.out->recipe = (tensor_recipe){run_convolution, x, .layer = layer};
    if (t->rows->caching && taps > 1)
        run_after_history(t, &s);
    else
        run_convolution(t, s.out);
    count_product(t, &s);
    RECORD(t, x->needs_grad || parameter_trains(layer->weight), s.out, convolution_backward, s);
    return s.out;
}
