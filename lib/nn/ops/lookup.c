/* The ops that read rows of a table. */
#include "nn/ops/ops.h"
#include "nn/ops/split.h"

typedef struct {
    const parameter *table;
    int64_t first_element;
    const row_index *which;
    int32_t padding_id;
    tensor *addend, *out;
} lookup_saved;

static void lookup_backward(tape *t, const void *saved) {
    const lookup_saved *s = saved;
    if (parameter_trains(s->table))
        LAUNCH(t->device, scatter_rows, .rows = s->out->rows, .width = s->out->width, .index = s->which->index,
               .order = s->which->order, .skipped = s->padding_id, .x = s->out->grad, .factor = tape_unscale(t),
               .table = parameter_gradient(s->table) + s->first_element, .held = split_rows(t, s->table));
    if (s->addend && s->addend->needs_grad)
        tape_give_grad(t, s->addend, &s->out->grad);
}

static tensor *look_up(tape *t, lookup_saved s, const activation *addend) {
    const void *table = dtype_at(s.table->type, parameter_values(s.table), s.first_element);
    LAUNCH(t->device, gather_rows, .rows = s.out->rows, .width = s.out->width, .index = s.which->index, .table = table,
           .table_type = s.table->type, .addend = addend, .out = s.out->data, .held = split_rows(t, s.table));
    RECORD(t, parameter_trains(s.table) || (s.addend && s.addend->needs_grad), s.out, lookup_backward, s);
    return s.out;
}

tensor *op_embed(tape *t, const parameter *table, int32_t padding_id) {
    tensor *out = tape_tensor(t, t->rows->shape.tokens, table->columns);
    look_up(t, (lookup_saved){table, 0, &t->rows->ids, padding_id, NULL, out}, NULL);
    all_reduce_activations(split_process_group(t, table), out->data, out->rows * out->width);
    return out;
}

tensor *op_add_rows(tape *t, tensor *x, const parameter *table, int64_t first_row, const row_index *which) {
    tape_read(t, x);
    const activation *values = x->data;
    tensor *out = tape_tensor_reusing(t, x);
    return look_up(t, (lookup_saved){table, first_row * table->columns, which, -1, x, out}, values);
}
