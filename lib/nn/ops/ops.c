/* Lookups, dropout and gates. */
#include "nn/ops/ops.h"

#include "nn/ops/split.h"

typedef struct {
    const parameter *table;
    int64_t first; /* element */
    const row_index *which;
    int32_t padding_id;
    tensor *out;
} lookup_saved;

static void lookup_backward(tape *t, const void *saved) {
    const lookup_saved *s = saved;
    LAUNCH(t->device, scatter_rows, s->out->rows, s->out->width, s->which->index, s->which->order, s->padding_id,
           s->out->grad, tape_unscale(t), parameter_gradient(s->table) + s->first, split_rows(t, s->table));
}

static void look_up(tape *t, lookup_saved s, const activation *addend) {
    const void *table = dtype_at(s.table->type, parameter_values(s.table), s.first);
    LAUNCH(t->device, gather_rows, s.out->rows, s.out->width, s.which->index, table, s.table->type, addend, s.out->data,
           split_rows(t, s.table));
    RECORD(t, parameter_trains(s.table), s.out, lookup_backward, s);
}

tensor *op_embed(tape *t, const parameter *table, int32_t padding_id) {
    tensor *out = tape_tensor(t, t->rows->shape.tokens, table->columns);
    look_up(t, (lookup_saved){table, 0, &t->rows->ids, padding_id, out}, NULL);
    all_reduce_activations(split_process_group(t, table), out->data, out->rows * out->width);
    return out;
}

void op_add_rows(tape *t, tensor *x, const parameter *table, int64_t first_row, const row_index *which) {
    look_up(t, (lookup_saved){table, first_row * table->columns, which, -1, x}, x->data);
}

typedef struct {
    dropout_mask mask;
    tensor *x, *residual;
} dropout_saved;

static void dropout_backward(tape *t, const void *saved) {
    const dropout_saved *s = saved;
    tensor *x = s->x;
    bool passes_on = s->residual && s->residual->needs_grad;
    activation *masked = passes_on ? device_take(t->device, x->bytes) : x->grad;
    LAUNCH(t->device, dropout, x->rows, x->width, s->mask, x->grad, NULL, masked);
    if (passes_on)
        tape_give_grad(t, s->residual, &x->grad);
    x->grad = masked;
}

void op_dropout(tape *t, tensor *x, dropout_site dropout, tensor *residual) {
    dropout_saved s = {tape_mask(t, dropout), x, residual};
    if (s.mask.rate == 0 && !residual)
        return;
    LAUNCH(t->device, dropout, x->rows, x->width, s.mask, x->data, residual ? residual->data : NULL, x->data);
    RECORD(t, x->needs_grad || (residual && residual->needs_grad), x, dropout_backward, s);
}

typedef struct {
    void (*gradient)(device *, const swiglu_grad_args *);
    tensor *x, *out;
} gate_saved;

static void gate_backward(tape *t, const void *saved) {
    const gate_saved *s = saved;
    /* Nothing reads the input again, so its gradient takes its place, and the widest buffer is not needed twice. */
    s->gradient(t->device, &(swiglu_grad_args){s->out->rows, s->out->width, s->x->data, s->out->grad, s->x->data});
    tape_give_grad(t, s->x, &s->x->data);
}

static void run_swiglu(tape *t, const tensor *out) {
    LAUNCH(t->device, swiglu, out->rows, out->width, out->recipe.x->data, out->data);
}

static void run_gelu(tape *t, const tensor *out) {
    LAUNCH(t->device, gelu, out->rows, out->width, out->recipe.x->data, out->data);
}

static tensor *gate(tape *t, void (*run)(tape *, const tensor *), gate_saved s) {
    s.out->read_once = true;
    s.out->recipe = (tensor_recipe){run, .x = s.x};
    run(t, s.out);
    RECORD(t, s.x->needs_grad, s.out, gate_backward, s);
    return s.out;
}

tensor *op_swiglu(tape *t, tensor *gate_up) {
    tensor *out = tape_tensor(t, gate_up->rows, gate_up->width / 2);
    return gate(t, run_swiglu, (gate_saved){t->device->kernels.swiglu_grad, gate_up, out});
}

tensor *op_gelu(tape *t, tensor *x) {
    return gate(t, run_gelu, (gate_saved){t->device->kernels.gelu_grad, x, tape_tensor(t, x->rows, x->width)});
}
