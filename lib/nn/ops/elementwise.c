/* The ops that treat each element by itself. */
#include "nn/ops/ops.h"

static int64_t elements(const tensor *x) {
    return x->rows * x->width;
}

typedef struct {
    tensor *x, *out;
    float factor;
    const parameter *stored_factor; /* or NULL */
} scale_saved;

static void scale_backward(tape *t, const void *saved) {
    const scale_saved *s = saved;
    LAUNCH(t->device, multiply, .count = elements(s->out), .factor = s->factor, .a = s->out->grad, .out = s->out->grad,
           .stored_factor = parameter_values(s->stored_factor));
    tape_give_grad(t, s->x, &s->out->grad);
}

static tensor *scale(tape *t, tensor *x, float factor, const parameter *stored_factor) {
    tape_read(t, x);
    const activation *values = x->data;
    const scale_saved s = {x, tape_tensor_reusing(t, x), factor, stored_factor};
    LAUNCH(t->device, multiply, .count = elements(x), .factor = factor, .a = values, .out = s.out->data,
           .stored_factor = parameter_values(stored_factor));
    RECORD(t, x->needs_grad, s.out, scale_backward, s);
    return s.out;
}

tensor *op_scale(tape *t, tensor *x, float factor) {
    return scale(t, x, factor, NULL);
}

tensor *op_scale_by(tape *t, tensor *x, const parameter *factor) {
    CHECK(factor->role == ROLE_BUFFER && parameter_elements(factor) == 1);
    return scale(t, x, 1, factor);
}

typedef struct {
    tensor *x, *residual, *out;
    float factor;
} scale_add_saved;

static void scale_add_backward(tape *t, const void *saved) {
    const scale_add_saved *s = saved;
    if (s->x->needs_grad) {
        bool accumulate;
        activation *x_grad = tape_grad(t, s->x, &accumulate);
        LAUNCH(t->device, multiply, .count = elements(s->out), .factor = s->factor, .a = s->out->grad, .out = x_grad,
               .addend = accumulate ? x_grad : NULL);
    }
    if (s->residual->needs_grad)
        tape_give_grad(t, s->residual, &s->out->grad);
}

tensor *op_scale_add(tape *t, tensor *x, float factor, tensor *residual) {
    CHECK(x->rows == residual->rows && x->width == residual->width);
    tape_read(t, x);
    tape_read(t, residual);
    const activation *values = x->data, *addend = residual->data;
    const scale_add_saved s = {x, residual, tape_tensor_reusing(t, x), factor};
    LAUNCH(t->device, multiply, .count = elements(x), .factor = factor, .a = values, .out = s.out->data,
           .addend = addend);
    RECORD(t, x->needs_grad || residual->needs_grad, s.out, scale_add_backward, s);
    return s.out;
}

typedef struct {
    tensor *a, *b, *out;
} binary_saved;

/* Adds the result's gradient to x's, times `other` unless that is NULL. */
static void give_product(tape *t, tensor *x, const tensor *out, const tensor *other) {
    activation *grad = device_take(t->device, x->bytes);
    LAUNCH(t->device, multiply, .count = elements(x), .factor = 1, .a = out->grad, .b = other ? other->data : NULL,
           .out = grad);
    tape_give_grad(t, x, &grad);
}

static void add_backward(tape *t, const void *saved) {
    const binary_saved *s = saved;
    if (s->a->needs_grad && s->b->needs_grad) /* only one of them can take the buffer over */
        give_product(t, s->b, s->out, NULL);
    tape_give_grad(t, s->a->needs_grad ? s->a : s->b, &s->out->grad);
}

static void multiply_backward(tape *t, const void *saved) {
    const binary_saved *s = saved;
    if (s->a->needs_grad)
        give_product(t, s->a, s->out, s->b);
    if (s->b->needs_grad)
        give_product(t, s->b, s->out, s->a);
}

static binary_saved binary_result(tape *t, tensor *a, tensor *b) {
    CHECK(a->rows == b->rows && a->width == b->width);
    return (binary_saved){a, b, tape_tensor_reusing(t, tensor_is_expendable(a) ? a : b)};
}

tensor *op_add(tape *t, tensor *a, tensor *b) {
    tape_read(t, a);
    tape_read(t, b);
    const activation *a_values = a->data, *b_values = b->data;
    const binary_saved s = binary_result(t, a, b);
    LAUNCH(t->device, add, .count = elements(a), .a = a_values, .b = b_values, .out = s.out->data);
    RECORD(t, a->needs_grad || b->needs_grad, s.out, add_backward, s);
    return s.out;
}

tensor *op_multiply(tape *t, tensor *a, tensor *b) {
    tape_save_if(t, a, b->needs_grad);
    tape_save_if(t, b, a->needs_grad);
    const activation *a_values = a->data, *b_values = b->data;
    const binary_saved s = binary_result(t, a, b);
    LAUNCH(t->device, multiply, .count = elements(a), .factor = 1, .a = a_values, .b = b_values, .out = s.out->data);
    RECORD(t, a->needs_grad || b->needs_grad, s.out, multiply_backward, s);
    return s.out;
}

typedef struct {
    dropout_mask mask;
    tensor *x, *residual, *out;
} dropout_saved;

static void drop(tape *t, const dropout_saved *s, const activation *x, const activation *addend, activation *out) {
    if (s->mask.rate > 0 || addend || out != x)
        LAUNCH(t->device, dropout, .rows = s->out->rows, .width = s->out->width, .mask = s->mask, .x = x,
               .addend = addend, .out = out);
}

static void dropout_backward(tape *t, const void *saved) {
    const dropout_saved *s = saved;
    const bool passes_on = s->residual && s->residual->needs_grad;
    activation *masked = passes_on ? device_take(t->device, s->x->bytes) : s->out->grad;
    drop(t, s, s->out->grad, NULL, masked);
    if (passes_on)
        tape_give_grad(t, s->residual, &s->out->grad);
    s->out->grad = NULL;
    tape_give_grad(t, s->x, &masked);
}

tensor *op_dropout(tape *t, tensor *x, dropout_site dropout, tensor *residual) {
    tape_read(t, x);
    tape_read(t, residual);
    const activation *values = x->data, *addend = residual ? residual->data : NULL;
    const dropout_saved s = {tape_mask(t, dropout), x, residual, tape_tensor_reusing(t, x)};
    drop(t, &s, values, addend, s.out->data);
    RECORD(t, x->needs_grad || (residual && residual->needs_grad), s.out, dropout_backward, s);
    return s.out;
}

typedef struct {
    gate_kind kind;
    tensor *x, *up, *out;
    bool in_place; /* x's gradient may overwrite x, so that a layer's widest buffer is not needed twice */
} gate_saved;

static void gate_backward(tape *t, const void *saved) {
    const gate_saved *s = saved;
    activation *x_grad = s->in_place ? s->x->data : device_take(t->device, s->x->bytes);
    LAUNCH(t->device, gate_grad, .kind = s->kind, .rows = s->out->rows, .width = s->out->width, .x = s->x->data,
           .out_grad = s->out->grad, .x_grad = x_grad, .up = s->up ? s->up->data : NULL,
           .up_grad = s->up ? s->out->grad : NULL);
    tape_give_grad(t, s->x, s->in_place ? &s->x->data : &x_grad);
    if (s->up && s->up->needs_grad)
        tape_give_grad(t, s->up, &s->out->grad);
}

static void run_gate(tape *t, const tensor *out) {
    const tensor_recipe *from = &out->recipe;
    LAUNCH(t->device, gate, .kind = from->kind, .rows = out->rows, .width = out->width, .x = from->x->data,
           .out = out->data, .up = from->second ? from->second->data : NULL);
}

static tensor *gate(tape *t, tensor *x, tensor *up, gate_kind kind, int64_t width) {
    CHECK(kind != GATE_CLAMPED); /* only op_experts has a clamp to give */
    const gate_saved s = {kind, x, up, tape_tensor(t, x->rows, width), tensor_is_expendable(x)};
    tape_save(t, x);
    tape_save(t, up);
    s.out->recipe = (tensor_recipe){run_gate, x, .kind = kind, .second = up};
    run_gate(t, s.out);
    RECORD(t, x->needs_grad || (up && up->needs_grad), s.out, gate_backward, s);
    return s.out;
}

tensor *op_gate(tape *t, tensor *x, gate_kind kind) {
    CHECK(x->width % gate_inputs(kind) == 0);
    return gate(t, x, NULL, kind, x->width / gate_inputs(kind));
}

tensor *op_gate_apart(tape *t, tensor *x, tensor *up, gate_kind kind) {
    CHECK(gate_inputs(kind) == 2 && x->rows == up->rows && x->width == up->width);
    return gate(t, x, up, kind, x->width);
}

typedef struct {
    tensor *x, *gates, *addend, *out;
} gate_rows_saved;

static void gate_rows_backward(tape *t, const void *saved) {
    const gate_rows_saved *s = saved;
    activation *x_grad = device_take(t->device, s->x->bytes), *gates_grad = device_take(t->device, s->gates->bytes);
    LAUNCH(t->device, gate_rows_grad, .rows = s->x->rows, .width = s->x->width, .gates = s->gates->data,
           .x = s->x->data, .out_grad = s->out->grad, .gates_grad = gates_grad, .x_grad = x_grad);
    tape_give_grad(t, s->x, &x_grad);
    tape_give_grad(t, s->gates, &gates_grad);
    if (s->addend->needs_grad)
        tape_give_grad(t, s->addend, &s->out->grad);
}

tensor *op_gate_rows(tape *t, tensor *x, tensor *gates, tensor *addend) {
    CHECK(gates->width == 1 && addend->width == x->width);
    const bool needs_grad = x->needs_grad || gates->needs_grad || addend->needs_grad;
    tape_save_if(t, x, needs_grad);
    tape_save_if(t, gates, needs_grad);
    tape_read(t, addend);
    const activation *added = addend->data;
    const gate_rows_saved s = {x, gates, addend, tape_tensor_reusing(t, addend)};
    LAUNCH(t->device, gate_rows, .rows = x->rows, .width = x->width, .gates = gates->data, .x = x->data,
           .addend = added, .out = s.out->data);
    RECORD(t, needs_grad, s.out, gate_rows_backward, s);
    return s.out;
}
