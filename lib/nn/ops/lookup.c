/* The ops that read rows of a table. */
#include "nn/ops/ops.h"
#include "nn/ops/split.h"
#include "nn/store/host_table.h"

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
    if (table->group->table_home)
        host_table_look_up(t->device, table, split_rows(t, table), ragged_ids(t->rows), out->rows, out->data);
    else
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

tensor *op_add_embedding(tape *t, tensor *x, const parameter *table, const row_index *which, int32_t padding_id) {
    tape_read(t, x);
    const activation *values = x->data;
    return look_up(t, (lookup_saved){table, 0, which, padding_id, x, tape_tensor_reusing(t, x)}, values);
}

/* ---- From a row for each token to a row for each target, and back ---- */

typedef struct {
    tensor *x, *out;
    const int32_t *inverse; /* for each row of x, its place in `out`, or -1 */
} move_saved;

static void move_backward(tape *t, const void *saved) {
    const move_saved *s = saved;
    bool accumulate;
    activation *x_grad = tape_grad(t, s->x, &accumulate);
    LAUNCH(t->device, gather_rows, .rows = s->x->rows, .width = s->x->width, .index = s->inverse, .table = s->out->grad,
           .table_type = t->device->activation_type, .addend = accumulate ? x_grad : NULL, .out = x_grad);
}

static tensor *move_rows(tape *t, tensor *x, int64_t rows, const int32_t *index, const int32_t *inverse) {
    tape_read(t, x);
    const move_saved s = {x, tape_tensor(t, rows, x->width), inverse};
    LAUNCH(t->device, gather_rows, .rows = rows, .width = x->width, .index = index, .table = x->data,
           .table_type = t->device->activation_type, .out = s.out->data);
    RECORD(t, x->needs_grad, s.out, move_backward, s);
    return s.out;
}

tensor *op_pick_targets(tape *t, tensor *x) {
    return move_rows(t, x, t->rows->shape.targets, t->rows->target_rows, t->rows->target_places);
}

tensor *op_place_targets(tape *t, tensor *x) {
    return move_rows(t, x, t->rows->shape.tokens, t->rows->target_places, t->rows->target_rows);
}
