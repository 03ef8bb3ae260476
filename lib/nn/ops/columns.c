/* The ops that cut and join tensors by columns. */
#include "nn/ops/ops.h"

typedef struct {
    column_range parts[2]; /* the second may be zeroed */
    tensor *out;
} join_saved;

static void part_backward(tape *t, const tensor *out, int64_t column, const column_range *part) {
    device *on = t->device;
    tensor *x = part->of;
    bool accumulate;
    activation *x_grad = tape_grad(t, x, &accumulate);
    if (!accumulate && part->count < x->width)
        LAUNCH(on, copy_columns, .rows = x->rows, .width = x->width, .stride = x->width, .out = x_grad);
    LAUNCH(on, copy_columns, .rows = x->rows, .width = part->count, .stride = out->width,
           .x = activation_at(on, out->grad, column), .out = activation_at(on, x_grad, part->first),
           .out_stride = x->width, .accumulate = accumulate);
}

static void join_backward(tape *t, const void *saved) {
    const join_saved *s = saved;
    for (size_t i = 0; i < COUNT(s->parts); i++)
        if (s->parts[i].of && s->parts[i].of->needs_grad)
            part_backward(t, s->out, i ? s->parts[0].count : 0, &s->parts[i]);
}

static void part_forward(device *on, const tensor *out, int64_t column, const column_range *part) {
    const tensor *x = part->of;
    CHECK(x->rows == out->rows && part->first >= 0 && part->first + part->count <= x->width);
    LAUNCH(on, copy_columns, .rows = x->rows, .width = part->count, .stride = x->width,
           .x = activation_at(on, x->data, part->first), .out = activation_at(on, out->data, column),
           .out_stride = out->width);
}

tensor *op_join_columns(tape *t, column_range left, column_range right) {
    tape_read(t, left.of);
    tape_read(t, right.of);
    const join_saved s = {{left, right}, tape_tensor(t, left.of->rows, left.count + right.count)};
    part_forward(t->device, s.out, 0, &left);
    if (right.of)
        part_forward(t->device, s.out, left.count, &right);
    RECORD(t, left.of->needs_grad || (right.of && right.of->needs_grad), s.out, join_backward, s);
    return s.out;
}

tensor *op_columns(tape *t, tensor *x, int64_t first, int64_t count) {
    return op_join_columns(t, (column_range){x, first, count}, (column_range){0});
}
