/* The linear layer, which is also LoRA's one home. */
#include "nn/ops/ops.h"
#include "nn/ops/products.h"
#include "nn/ops/split.h"

typedef struct {
    const linear_layer *layer;
    tensor *x, *residual, *out;
    tensor *lowered; /* dropout(x) downs^T */
} linear_saved;

static product product_in(const tape *t, const linear_layer *layer, const parameter *weight, bool transposed,
                          int64_t rows) {
    product p = product_of(t, weight, transposed, rows);
    if (layer->on_targets)
        p.fillers = t->rows->fillers.targets;
    return p;
}

/* ---- LoRA ---- */

static int64_t rank_of(const linear_layer *layer) {
    return layer->downs->rows / layer->low_rank_count;
}

/* How many modules share one product with `downs`. Under dropout each has its own mask, as in peft, and so its own
 * product. */
static int joined_modules(const tape *t, const linear_layer *layer) {
    return tape_mask(t, layer->low_ranks[0].dropout).rate > 0 ? 1 : layer->low_rank_count;
}

static product lowering(const tape *t, const linear_saved *s, int first) {
    product p = product_in(t, s->layer, s->layer->downs, false, s->x->rows);
    p.first_output = first * rank_of(s->layer);
    p.outputs = joined_modules(t, s->layer) * rank_of(s->layer);
    return p;
}

static product raising(const tape *t, const linear_saved *s, const low_rank *part) {
    product p = product_in(t, s->layer, part->up, false, s->out->rows);
    p.in_stride = s->lowered->width;
    p.out_stride = s->out->width;
    p.factor = part->scale;
    return p;
}

static activation *lowered_columns(const tape *t, const linear_saved *s, int module) {
    return activation_at(t->device, s->lowered->data, module * rank_of(s->layer));
}

/* x under the part's mask, in a buffer to release; NULL if nothing is dropped. Backward makes it again. */
static activation *dropped_input(tape *t, const low_rank *part, const tensor *x) {
    dropout_mask mask = tape_mask(t, part->dropout);
    if (mask.rate == 0)
        return NULL;
    activation *dropped = device_take(t->device, x->bytes);
    LAUNCH(t->device, dropout, .rows = x->rows, .width = x->width, .mask = mask, .x = x->data, .out = dropped);
    return dropped;
}

static void low_rank_forward(tape *t, linear_saved *s) {
    const linear_layer *layer = s->layer;
    s->lowered = tape_tensor(t, s->x->rows, layer->downs->rows);
    for (int first = 0; first < layer->low_rank_count; first += joined_modules(t, layer)) {
        const product down = lowering(t, s, first);
        activation *dropped = dropped_input(t, &layer->low_ranks[first], s->x);
        product_forward(t, &down, dropped ? dropped : s->x->data, NULL, NULL, lowered_columns(t, s, first));
        device_release(t->device, dropped, s->x->bytes);
    }
    for (int i = 0; i < layer->low_rank_count && layer != t->skipped_producer; i++) {
        const product up = raising(t, s, &layer->low_ranks[i]);
        activation *columns = activation_at(t->device, s->out->data, layer->low_ranks[i].first_output);
        product_forward(t, &up, lowered_columns(t, s, i), columns, NULL, columns);
    }
}

/* On a split layer one factor is split with it. The other is replicated, and sees only this rank's terms. */
static const parameter *if_replicated(const parameter *factor, const parameter *other) {
    return is_split(other) ? factor : NULL;
}

/* Overwrites the module's columns of `lowered` with their gradient. */
static void raising_backward(tape *t, const linear_saved *s, int module) {
    const low_rank *part = &s->layer->low_ranks[module];
    const product up = raising(t, s, part);
    const activation *out_grad = activation_at(t->device, s->out->grad, part->first_output);
    partial_gradient_begin(t, if_replicated(part->up, s->layer->downs));
    product_weight_grad(t, &up, lowered_columns(t, s, module), out_grad);
    partial_gradient_end(t, if_replicated(part->up, s->layer->downs));
    product_input_grad(t, &up, out_grad, lowered_columns(t, s, module), false);
}

/* Adds to x's gradient, which exists by now if it is needed. */
static void lowering_backward(tape *t, const linear_saved *s, int first) {
    const low_rank *part = &s->layer->low_ranks[first];
    const tensor *x = s->x;
    const product down = lowering(t, s, first);
    activation *dropped = dropped_input(t, part, x), *lowered_grad = lowered_columns(t, s, first);
    product_weight_grad(t, &down, dropped ? dropped : x->data, lowered_grad);
    if (x->needs_grad)
        product_input_grad(t, &down, lowered_grad, dropped ? dropped : x->grad, !dropped);
    if (x->needs_grad && dropped)
        LAUNCH(t->device, dropout, .rows = x->rows, .width = x->width, .mask = tape_mask(t, part->dropout),
               .x = dropped, .addend = x->grad, .out = x->grad);
    device_release(t->device, dropped, x->bytes);
}

static void low_rank_backward(tape *t, const linear_saved *s) {
    const linear_layer *layer = s->layer;
    for (int i = 0; i < layer->low_rank_count; i++)
        raising_backward(t, s, i);
    partial_gradient_begin(t, if_replicated(layer->downs, layer->low_ranks[0].up));
    for (int first = 0; first < layer->low_rank_count; first += joined_modules(t, layer))
        lowering_backward(t, s, first);
    partial_gradient_end(t, if_replicated(layer->downs, layer->low_ranks[0].up));
}

/* ---- The layer ---- */

static bool layer_trains(const linear_layer *layer) {
    return parameter_trains(layer->weight) || layer->low_rank_count > 0;
}

static void linear_backward(tape *t, const void *saved) {
    const linear_saved *s = saved;
    const product p = product_in(t, s->layer, s->layer->weight, s->layer->transposed, s->x->rows);
    if (layer_trains(s->layer))
        tape_restore(t, s->x);
    product_weight_grad(t, &p, s->x->data, s->out->grad);
    bias_backward(t, s->layer->bias, s->out);
    process_group *sharers = linear_splits_outputs(s->layer) ? split_process_group(t, s->layer->weight) : NULL;
    if (s->x->needs_grad) {
        bool accumulate;
        activation *x_grad = tape_grad(t, s->x, &accumulate);
        /* What x's gradient holds by now is whole on every rank, and must enter the sum once. */
        product_input_grad(t, &p, s->out->grad, x_grad, accumulate && process_group_rank(sharers) == 0);
    }
    if (s->lowered)
        low_rank_backward(t, s);
    if (s->x->needs_grad)
        all_reduce_activations(sharers, s->x->grad, s->x->rows * s->x->width);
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
    const product p = product_in(t, layer, layer->weight, layer->transposed, x->rows);
    CHECK(x->width == product_inputs(&p));
    tape_save_or_remake(t, x, layer_trains(layer));
    tape_read(t, residual);
    linear_saved s = {layer, x, residual, .out = tape_tensor(t, x->rows, p.outputs)};
    process_group *sharers = linear_splits_inputs(layer) ? split_process_group(t, layer->weight) : NULL;
    s.out->producer = layer;
    if (layer != t->skipped_producer)
        product_forward(t, &p, x->data, residual && !sharers ? residual->data : NULL,
                        process_group_rank(sharers) == 0 ? parameter_values(layer->bias) : NULL, s.out->data);
    if (layer->low_rank_count)
        low_rank_forward(t, &s);
    if (sharers && layer != t->skipped_producer)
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
