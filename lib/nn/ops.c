/* The ops that treat each token by itself. */
#include "nn/ops.h"

#include "nn/products.h"

typedef struct {
    const parameter *table;
    int32_t padding_id;
    const ragged_batch *rows;
    tensor *out;
} embed_saved;

static void embed_backward(tape *t, const void *saved) {
    const embed_saved *s = saved;
    LAUNCH(t->device, scatter_rows, s->out->rows, s->out->width, s->rows->ids, s->padding_id, s->out->grad,
           parameter_data(s->table, PLANE_GRADIENT));
}

tensor *op_embed(tape *t, const parameter *table, int32_t padding_id, const ragged_batch *rows) {
    embed_saved s = {table, padding_id, rows, tape_tensor(t, rows->tokens, table->columns)};
    LAUNCH(t->device, gather_rows, rows->tokens, table->columns, rows->ids, parameter_data(table, PLANE_WEIGHTS),
           s.out->data);
    RECORD(t, embed_backward, s);
    return s.out;
}

typedef struct {
    const linear_layer *layer;
    tensor *x, *residual, *out;
} linear_saved;

static void linear_backward(tape *t, const void *saved) {
    const linear_saved *s = saved;
    bool accumulate;
    float *x_grad = tape_grad(t, s->x, &accumulate);
    product_backward(t->device, s->layer->weight, s->x->rows, s->x->data, s->out->grad, x_grad, accumulate);
    if (s->layer->bias)
        LAUNCH(t->device, column_sum, s->out->rows, s->out->width, s->out->grad,
               parameter_data(s->layer->bias, PLANE_GRADIENT));
    if (s->residual)
        tape_give_grad(t, s->residual, &s->out->grad);
}

tensor *op_linear(tape *t, tensor *x, const linear_layer *layer, tensor *residual) {
    CHECK(x->width == layer->weight->columns);
    linear_saved s = {layer, x, residual, tape_tensor(t, x->rows, layer->weight->rows)};
    product_forward(t, layer->weight, x->rows, x->data, residual ? residual->data : NULL,
                    parameter_data(layer->bias, PLANE_WEIGHTS), s.out->data);
    RECORD(t, linear_backward, s);
    return s.out;
}

/* A norm over `groups` runs of a row, from `column` on. */
typedef struct {
    const norm_layer *layer;
    int64_t column, groups;
    tensor *inverse_rms;
} norm_part;

static norm_shape part_shape(const norm_part *part, const tensor *x) {
    return (norm_shape){x->rows, part->groups, part->layer->weight->rows, x->width};
}

static norm_part normalize(tape *t, const norm_layer *layer, int64_t column, int64_t groups, const tensor *x,
                           tensor *out) {
    norm_part part = {layer, column, groups, tape_tensor(t, x->rows, groups)};
    LAUNCH(t->device, rmsnorm, part_shape(&part, x), layer->epsilon, x->data + column,
           parameter_data(layer->weight, PLANE_WEIGHTS), out->data + column, part.inverse_rms->data);
    return part;
}

static void normalize_backward(tape *t, const norm_part *part, const tensor *x, const tensor *out, bool accumulate) {
    const parameter *weight = part->layer->weight;
    int64_t workspace_bytes = SUM_PARTS * weight->rows * (int64_t)sizeof(float);
    float *workspace = device_take(t->device, workspace_bytes);
    LAUNCH(t->device, rmsnorm_grad, part_shape(part, x), x->data + part->column, parameter_data(weight, PLANE_WEIGHTS),
           part->inverse_rms->data, out->grad + part->column, x->grad + part->column, accumulate,
           parameter_data(weight, PLANE_GRADIENT), workspace);
    device_release(t->device, workspace, workspace_bytes);
}

typedef struct {
    tensor *x, *out;
    norm_part parts[2];
} norm_saved;

static void rmsnorm_backward(tape *t, const void *saved) {
    const norm_saved *s = saved;
    bool accumulate;
    tape_grad(t, s->x, &accumulate);
    normalize_backward(t, &s->parts[0], s->x, s->out, accumulate);
}

tensor *op_rmsnorm(tape *t, tensor *x, const norm_layer *layer) {
    norm_saved s = {.x = x, .out = tape_tensor(t, x->rows, x->width)};
    s.parts[0] = normalize(t, layer, 0, 1, x, s.out);
    RECORD(t, rmsnorm_backward, s);
    return s.out;
}

static void copy_values(tape *t, const norm_saved *s, const float *from, float *to) {
    int64_t width = s->parts[1].groups * s->parts[1].layer->weight->rows, column = s->x->width - width;
    LAUNCH(t->device, copy_columns, s->x->rows, width, s->x->width, from + column, to + column);
}

static void head_norm_backward(tape *t, const void *saved) {
    const norm_saved *s = saved;
    bool accumulate;
    tape_grad(t, s->x, &accumulate);
    CHECK(!accumulate);
    normalize_backward(t, &s->parts[0], s->x, s->out, false);
    normalize_backward(t, &s->parts[1], s->x, s->out, false);
    copy_values(t, s, s->out->grad, s->x->grad);
}

tensor *op_head_norm(tape *t, tensor *qkv, const attention_layout *layout, const norm_layer *query_norm,
                     const norm_layer *key_norm) {
    norm_saved s = {.x = qkv, .out = tape_tensor(t, qkv->rows, qkv->width)};
    s.parts[0] = normalize(t, query_norm, 0, layout->heads, qkv, s.out);
    s.parts[1] = normalize(t, key_norm, layout->heads * layout->head_width, layout->kv_heads, qkv, s.out);
    copy_values(t, &s, qkv->data, s.out->data);
    RECORD(t, head_norm_backward, s);
    return s.out;
}

typedef struct {
    tensor *x, *out;
} swiglu_saved;

static void swiglu_backward(tape *t, const void *saved) {
    const swiglu_saved *s = saved;
    /* Nothing reads the input again, so its gradient takes its place, and the widest buffer is not needed twice. */
    LAUNCH(t->device, swiglu_grad, s->out->rows, s->out->width, s->x->data, s->out->grad, s->x->data);
    tape_give_grad(t, s->x, &s->x->data);
}

tensor *op_swiglu(tape *t, tensor *gate_up) {
    swiglu_saved s = {gate_up, tape_tensor(t, gate_up->rows, gate_up->width / 2)};
    LAUNCH(t->device, swiglu, s.out->rows, s.out->width, gate_up->data, s.out->data);
    RECORD(t, swiglu_backward, s);
    return s.out;
}
