/* The linear layer, which is also LoRA's one home. */
#include "nn/ops.h"
#include "nn/products.h"
#include "nn/split.h"

typedef struct {
    const linear_layer *layer;
    tensor *x, *residual, *out;
    tensor *lowered[MOST_LOW_RANKS]; /* dropout(x) down^T */
} linear_saved;

static product raising(const low_rank *part, const tensor *out) {
    product p = product_of(part->up, false, out->rows);
    p.out_stride = out->width;
    p.factor = part->scale;
    return p;
}

/* x under the part's mask, in a buffer to release; NULL if nothing is dropped. Backward makes it again. */
static activation *dropped_input(tape *t, const low_rank *part, const tensor *x) {
    dropout_mask mask = tape_mask(t, part->dropout);
    if (mask.rate == 0)
        return NULL;
    activation *dropped = device_take(t->device, x->bytes);
    LAUNCH(t->device, dropout, x->rows, x->width, mask, x->data, NULL, dropped);
    return dropped;
}

static tensor *low_rank_forward(tape *t, const low_rank *part, const tensor *x, tensor *out) {
    const product down = product_of(part->down, false, x->rows), up = raising(part, out);
    tensor *lowered = tape_tensor(t, x->rows, down.outputs);
    activation *dropped = dropped_input(t, part, x), *columns = activation_at(t->device, out->data, part->first_output);
    product_forward(t, &down, dropped ? dropped : x->data, NULL, NULL, lowered->data);
    if (out->maker != t->unread)
        product_forward(t, &up, lowered->data, columns, NULL, columns);
    device_release(t->device, dropped, x->bytes);
    return lowered;
}

/* On a split layer one factor is split with it, and the other is replicated and sees only this rank's terms. */
static const parameter *replicated_factor(const low_rank *part) {
    return is_split(part->down) ? part->up : is_split(part->up) ? part->down : NULL;
}

/* Adds to x's gradient, which exists by now if it is needed. */
static void low_rank_backward(tape *t, const low_rank *part, const tensor *x, tensor *lowered, const tensor *out) {
    const product down = product_of(part->down, false, x->rows), up = raising(part, out);
    const activation *out_grad = activation_at(t->device, out->grad, part->first_output);
    activation *dropped = dropped_input(t, part, x), *lowered_grad = lowered->data;
    partial_gradient_begin(t, replicated_factor(part));
    product_weight_grad(t, &up, lowered->data, out_grad);
    product_input_grad(t, &up, out_grad, lowered_grad, false);
    product_weight_grad(t, &down, dropped ? dropped : x->data, lowered_grad);
    partial_gradient_end(t, replicated_factor(part));
    if (x->needs_grad)
        product_input_grad(t, &down, lowered_grad, dropped ? dropped : x->grad, !dropped);
    if (x->needs_grad && dropped)
        LAUNCH(t->device, dropout, x->rows, x->width, tape_mask(t, part->dropout), dropped, x->grad, x->grad);
    device_release(t->device, dropped, x->bytes);
}

static bool layer_trains(const linear_layer *layer) {
    return parameter_trains(layer->weight) || layer->low_rank_count > 0;
}

/* Only the weights' gradients read x again. The results of norms and gates are a third of what a layer would keep, and
 * a CPU makes them anew in about a hundredth of a step. */
static void release_input(tape *t, const linear_layer *layer, tensor *x) {
    const bool may_remake = x->recipe.run && !t->device->is_gpu;
    if (!x->read_once || (layer_trains(layer) && !may_remake))
        return;
    device_release(t->device, x->data, x->bytes);
    x->data = NULL;
}

static void restore_input(tape *t, const linear_layer *layer, tensor *x) {
    if (x->data || !layer_trains(layer))
        return;
    x->data = device_take(t->device, x->bytes);
    x->recipe.run(t, x);
}

static void linear_backward(tape *t, const void *saved) {
    const linear_saved *s = saved;
    const product p = product_of(s->layer->weight, s->layer->transposed, s->x->rows);
    restore_input(t, s->layer, s->x);
    product_weight_grad(t, &p, s->x->data, s->out->grad);
    bias_backward(t, s->layer->bias, s->out);
    team *sharers = linear_splits_outputs(s->layer) ? split_team(t, s->layer->weight) : NULL;
    if (s->x->needs_grad) {
        bool accumulate;
        activation *x_grad = tape_grad(t, s->x, &accumulate);
        /* What x's gradient holds by now is whole on every rank, and must enter the sum once. */
        product_input_grad(t, &p, s->out->grad, x_grad, accumulate && team_rank(sharers) == 0);
    }
    for (int i = 0; i < s->layer->low_rank_count; i++)
        low_rank_backward(t, &s->layer->low_ranks[i], s->x, s->lowered[i], s->out);
    if (s->x->needs_grad)
        team_sum_activations(sharers, s->x->grad, s->x->rows * s->x->width);
    if (s->residual && s->residual->needs_grad)
        tape_give_grad(t, s->residual, &s->out->grad);
}

/* The residual comes last, since each step of a sum in 16 bits would round at its magnitude. */
static void sum_outputs(tape *t, team *sharers, tensor *out, const tensor *residual) {
    team_sum_activations(sharers, out->data, out->rows * out->width);
    if (residual)
        LAUNCH(t->device, add, out->rows * out->width, out->data, residual->data, out->data);
}

tensor *op_linear(tape *t, tensor *x, const linear_layer *layer, tensor *residual) {
    const product p = product_of(layer->weight, layer->transposed, x->rows);
    CHECK(x->width == product_inputs(&p));
    linear_saved s = {layer, x, residual, .out = tape_tensor(t, x->rows, p.outputs)};
    team *sharers = linear_splits_inputs(layer) ? split_team(t, layer->weight) : NULL;
    s.out->maker = layer;
    if (layer != t->unread)
        product_forward(t, &p, x->data, residual && !sharers ? residual->data : NULL,
                        team_rank(sharers) == 0 ? parameter_values(layer->bias) : NULL, s.out->data);
    for (int i = 0; i < layer->low_rank_count; i++)
        s.lowered[i] = low_rank_forward(t, &layer->low_ranks[i], x, s.out);
    if (sharers && layer != t->unread)
        sum_outputs(t, sharers, s.out, residual);
    release_input(t, layer, x);
    RECORD(t, layer_trains(layer) || x->needs_grad || (residual && residual->needs_grad), s.out, linear_backward, s);
    return s.out;
}

tensor *op_linear_dropout(tape *t, tensor *x, const linear_layer *layer, dropout_site dropout, tensor *residual) {
    if (tape_mask(t, dropout).rate == 0)
        return op_linear(t, x, layer, residual);
    tensor *out = op_linear(t, x, layer, NULL);
    op_dropout(t, out, dropout, residual);
    return out;
}
