#include "nn/cache/kv_cache.h"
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

static causal_convolution convolution_of(const tape *t, const causal_convolution_layer *layer, const tensor *x) {
    const input_columns inputs = columns_in(t, layer, x->data);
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
    LAUNCH(t->device, causal_convolve_grad, .of = convolution_of(t, layer, s->x), .out_grad = s->out->grad,
           .x_grad = grads.x, .in_gate_grad = grads.in_gate, .out_gate_grad = grads.out_gate, .factor = tape_unscale(t),
           .weight_grad = parameter_gradient(layer->weight), .bias_grad = parameter_gradient(layer->bias));
    count_product(t, s);
    if (parameter_trains(layer->weight))
        count_product(t, s);
}

static void run_convolution(tape *t, const tensor *out) {
    const tensor *x = out->recipe.x;
    LAUNCH(t->device, causal_convolve, .of = convolution_of(t, out->recipe.layer, x), .out = out->data);
}

static void resume_convolution(tape *t, const convolution_saved *s) {
    const kv_cache *cache = t->rows->cache;
    LAUNCH(t->device, resume_convolution, .records = kv_cache_records(cache), .of = convolution_of(t, s->layer, s->x),
           .states = kv_cache_states(cache, s->layer->cached_state), .out = s->out->data);
}

tensor *op_causal_convolution(tape *t, tensor *x, const causal_convolution_layer *layer) {
    const int64_t channels = layer->weight->rows, taps = layer->weight->columns;
    CHECK(taps <= MOST_TAPS && (layer->gated ? x->width == 3 * channels : x->width >= channels));
    tape_save(t, x);
    const convolution_saved s = {layer, x, tape_tensor(t, x->rows, channels)};
    s.out->recipe = (tensor_recipe){run_convolution, x, .layer = layer};
    if (t->rows->cache)
        resume_convolution(t, &s);
    else
        run_convolution(t, s.out);
    count_product(t, &s);
    RECORD(t, x->needs_grad || parameter_trains(layer->weight), s.out, convolution_backward, s);
    return s.out;
}
