/* The linear layer. */
#include "nn/ops/lora.h"
#include "nn/ops/split.h"

typedef struct {
    const linear_layer *layer;
    tensor *x, *residual, *out;
    tensor *lowered, *unscaled; /* as in lora_product; or NULL */
} linear_saved;

static product product_in(const tape *t, const linear_saved *s, const parameter *weight, bool transposed) {
    product p = product_of(t, weight, transposed, s->x->rows);
    p.out_stride = s->out->width;
    if (s->layer->on_targets)
        p.fillers = t->rows->fillers.targets;
    return p;
}

static lora_product whole_product(const tape *t, const linear_saved *s) {
    return (lora_product){s->layer,
                          product_in(t, s, s->layer->weight, s->layer->transposed),
                          .x = s->x->data,
                          .x_bytes = s->x->bytes,
                          .lowered = s->lowered ? s->lowered->data : NULL,
                          .unscaled = s->unscaled ? s->unscaled->data : NULL};
}

static bool layer_trains(const linear_layer *layer) {
    return parameter_trains(layer->weight) || layer->low_rank_count > 0 || layer->trained_count > 0;
}

static void trained_modules_forward(tape *t, const linear_saved *s) {
    for (const trained_module *each = s->layer->trained; each < s->layer->trained + s->layer->trained_count; each++) {
        const product p = product_in(t, s, each->weight, false);
        product_forward(t, &p, s->x->data, NULL, parameter_values(each->bias),
                        activation_at(t->device, s->out->data, each->first_output));
    }
}

/* Leaves zeros in its columns of the result's gradient, since the layer's own rows gave nothing there. */
static void trained_module_backward(tape *t, const linear_saved *s, const trained_module *module, activation *x_grad,
                                    bool accumulate) {
    device *on = t->device;
    const product p = product_in(t, s, module->weight, false);
    activation *columns = activation_at(on, s->out->grad, module->first_output);
    product_weight_grad(t, &p, s->x->data, columns);
    if (x_grad)
        product_input_grad(t, &p, columns, x_grad, accumulate);
    if (module->bias) {
        activation *own = device_take(on, s->out->bytes);
        LAUNCH(on, copy_columns, p.rows, p.outputs, p.out_stride, columns, own, .out_stride = p.outputs);
        bias_backward(t, module->bias, &(tensor){p.rows, p.outputs, .grad = own});
        device_release(on, own, s->out->bytes);
    }
    LAUNCH(on, copy_columns, p.rows, p.outputs, p.out_stride, .out = columns);
}

static void linear_backward(tape *t, const void *saved) {
    const linear_saved *s = saved;
    if (layer_trains(s->layer))
        tape_restore(t, s->x);
    const lora_product p = whole_product(t, s);
    product_weight_grad(t, &p.base, s->x->data, s->out->grad);
    bias_backward(t, s->layer->bias, s->out);
    process_group *sharers = linear_splits_outputs(s->layer) ? split_process_group(t, s->layer->weight) : NULL;
    bool accumulate = false;
    activation *x_grad = s->x->needs_grad ? tape_grad(t, s->x, &accumulate) : NULL;
    /* What x's gradient holds by now is whole on every rank, and must enter the sum once. */
    accumulate &= process_group_rank(sharers) == 0;
    for (int i = 0; i < s->layer->trained_count; i++, accumulate = true)
        trained_module_backward(t, s, &s->layer->trained[i], x_grad, accumulate);
    lora_backward(t, &p, s->out->grad, x_grad, accumulate);
    if (x_grad)
        all_reduce_activations(sharers, x_grad, s->x->rows * s->x->width);
    if (s->residual && s->residual->needs_grad)
        tape_give_grad(t, s->residual, &s->out->grad);
}

/* The residual comes last, since each step of a sum in 16 bits would round at its magnitude. */
static void sum_outputs(tape *t, process_group *sharers, tensor *out, const tensor *residual) {
    all_reduce_activations(sharers, out->data, out->rows * out->width);
    if (residual)
        LAUNCH(t->device, add, .count = out->rows * out->width, .a = out->data, .b = residual->data, .out = out->data);
}

tensor *op_linear(tape *t, tensor *x, const linear_layer *layer, tensor *residual) {
    CHECK(!(residual && layer->trained_count));
    lora_prepare(t, layer);
    tape_save_or_remake(t, x, layer_trains(layer));
    tape_read(t, residual);
    const bool is_used = layer != t->skipped_producer;
    linear_saved s = {layer, x, residual, .out = tape_tensor(t, x->rows, linear_outputs(layer))};
    s.lowered = layer->downs ? tape_tensor(t, x->rows, layer->downs->rows) : NULL;
    s.unscaled = layer->dora ? tape_tensor(t, x->rows, s.out->width) : NULL;
    s.out->producer = layer;
    const lora_product p = whole_product(t, &s);
    CHECK(x->width == product_inputs(&p.base));
    process_group *sharers = linear_splits_inputs(layer) ? split_process_group(t, layer->weight) : NULL;
    lora_forward(t, &p, residual && !sharers ? residual->data : NULL,
                 process_group_rank(sharers) == 0 ? parameter_values(layer->bias) : NULL, is_used ? s.out->data : NULL);
    if (is_used)
        trained_modules_forward(t, &s);
    if (sharers && is_used)
        sum_outputs(t, sharers, s.out, residual);
    RECORD(t, layer_trains(layer) || x->needs_grad || (residual && residual->needs_grad), s.out, linear_backward, s);
    return s.out;
}

tensor *op_linear_dropout(tape *t, tensor *x, const linear_layer *layer, dropout_site dropout, tensor *residual) {
    dropout.on_targets = layer->on_targets;
    if (tape_mask(t, dropout).rate == 0)
        return op_linear(t, x, layer, residual);
    tensor *projected = op_linear(t, x, layer, NULL);
    projected->producer = NULL;
    tensor *out = op_dropout(t, consume(projected), dropout, residual);
    out->producer = layer; /* if this result is unused, so is the product */
    return out;
}
