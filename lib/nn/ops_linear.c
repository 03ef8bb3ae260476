/* The linear layer, which is also LoRA's one home. */
#include "nn/ops.h"
#include "nn/products.h"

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
    product_forward(t, &up, lowered->data, columns, NULL, columns);
    device_release(t->device, dropped, x->bytes);
    return lowered;
}

/* Adds to x's gradient, which exists by now if it is needed. */
static void low_rank_backward(tape *t, const low_rank *part, const tensor *x, tensor *lowered, const tensor *out) {
    const product down = product_of(part->down, false, x->rows), up = raising(part, out);
    const activation *out_grad = activation_at(t->device, out->grad, part->first_output);
    activation *dropped = dropped_input(t, part, x), *lowered_grad = lowered->data;
    product_weight_grad(t, &up, lowered->data, out_grad);
    product_input_grad(t, &up, out_grad, lowered_grad, false);
    product_weight_grad(t, &down, dropped ? dropped : x->data, lowered_grad);
    if (x->tracked)
        product_input_grad(t, &down, lowered_grad, dropped ? dropped : x->grad, !dropped);
    if (x->tracked && dropped)
        LAUNCH(t->device, dropout, x->rows, x->width, tape_mask(t, part->dropout), dropped, x->grad, x->grad);
    device_release(t->device, dropped, x->bytes);
}

static void linear_backward(tape *t, const void *saved) {
    const linear_saved *s = saved;
    const product p = product_of(s->layer->weight, s->layer->transposed, s->x->rows);
    product_weight_grad(t, &p, s->x->data, s->out->grad);
    bias_backward(t, s->layer->bias, s->out);
    if (s->x->tracked) {
        bool accumulate;
        activation *x_grad = tape_grad(t, s->x, &accumulate);
        product_input_grad(t, &p, s->out->grad, x_grad, accumulate);
    }
    for (int i = 0; i < s->layer->low_rank_count; i++)
        low_rank_backward(t, &s->layer->low_ranks[i], s->x, s->lowered[i], s->out);
    if (s->residual && s->residual->tracked)
        tape_give_grad(t, s->residual, &s->out->grad);
}

tensor *op_linear(tape *t, tensor *x, const linear_layer *layer, tensor *residual) {
    const product p = product_of(layer->weight, layer->transposed, x->rows);
    CHECK(x->width == product_inputs(&p));
    linear_saved s = {layer, x, residual, .out = tape_tensor(t, x->rows, p.outputs)};
    product_forward(t, &p, x->data, residual ? residual->data : NULL, parameter_values(layer->bias), s.out->data);
    for (int i = 0; i < layer->low_rank_count; i++)
        s.lowered[i] = low_rank_forward(t, &layer->low_ranks[i], x, s.out);
    bool trains = parameter_trains(layer->weight) || layer->low_rank_count > 0;
    if (x->read_once && !trains) {
        device_release(t->device, x->data, x->bytes);
        x->data = NULL;
    }
    RECORD(t, trains || x->tracked || (residual && residual->tracked), s.out, linear_backward, s);
    return s.out;
}

tensor *op_linear_dropout(tape *t, tensor *x, const linear_layer *layer, dropout_site dropout, tensor *residual) {
    if (tape_mask(t, dropout).rate == 0)
        return op_linear(t, x, layer, residual);
    tensor *out = op_linear(t, x, layer, NULL);
    op_dropout(t, out, dropout, residual);
    return out;
}
