/* The ops that gate a mixer's heads. */
#include "nn/ops/mixers.h"
#include "nn/ops/split.h"

typedef struct {
    const gated_norm_layer *layer;
    tensor *x, *gates, *out;
    float *inverse_rms;
} gated_norm_saved;

static int64_t statistics_row_bytes(const gated_norm_layer *layer, const tensor *x) {
    return x->width / layer->weight->rows * (int64_t)sizeof(float);
}

static gated_heads heads_of(const tape *t, const gated_norm_layer *layer, const tensor *x, const tensor *gates,
                            float *inverse_rms) {
    return (gated_heads){.rows = x->rows,
                         .heads = x->width / layer->weight->rows,
                         .width = layer->weight->rows,
                         .gate_stride = gates->width,
                         .x = x->data,
                         .gates = activation_at(t->device, gates->data, layer->first_gate),
                         .weight = parameter_values(layer->weight),
                         .inverse_rms = inverse_rms};
}

static void repeat_gated_norm(tape *t, const tensor *out) {
    const gated_norm_layer *layer = out->recipe.layer;
    const int64_t bytes = t->rows->capacity.tokens * statistics_row_bytes(layer, out);
    float *unused = device_take(t->device, bytes);
    LAUNCH(t->device, gated_norm, .of = heads_of(t, layer, out->recipe.x, out->recipe.second, unused),
           .epsilon = layer->epsilon, .out = out->data);
    device_release(t->device, unused, bytes);
}

static void gated_norm_backward(tape *t, const void *saved) {
    const gated_norm_saved *s = saved;
    const parameter *weight = s->layer->weight;
    const int64_t workspace_bytes = SUM_PARTS * weight->rows * (int64_t)sizeof(float);
    float *workspace = device_take(t->device, workspace_bytes);
    activation *gates_grad = activation_at(t->device, tape_grad_by_columns(t, s->gates), s->layer->first_gate);
    partial_gradient_begin(t, weight); /* a rank may have only some of the heads */
    LAUNCH(t->device, gated_norm_grad, .of = heads_of(t, s->layer, s->x, s->gates, s->inverse_rms),
           .grad = s->out->grad, .gates_grad = gates_grad, .factor = tape_unscale(t),
           .weight_grad = parameter_gradient(weight), .workspace = workspace);
    partial_gradient_end(t, weight);
    device_release(t->device, workspace, workspace_bytes);
    tape_give_grad(t, s->x, &s->out->grad);
}

tensor *op_gated_norm(tape *t, tensor *x, tensor *gates, const gated_norm_layer *layer) {
    CHECK(x->width % layer->weight->rows == 0 && layer->first_gate + x->width <= gates->width);
    tape_save(t, x);
    tape_save(t, gates);
    gated_norm_saved s = {layer, x, gates, .out = tape_tensor(t, x->rows, x->width)};
    s.inverse_rms = tape_scratch(t, statistics_row_bytes(layer, x));
    s.out->recipe = (tensor_recipe){repeat_gated_norm, x, .layer = layer, .second = gates};
    LAUNCH(t->device, gated_norm, .of = heads_of(t, layer, x, gates, s.inverse_rms), .epsilon = layer->epsilon,
           .out = s.out->data);
    RECORD(t, x->needs_grad || gates->needs_grad || parameter_trains(layer->weight), s.out, gated_norm_backward, s);
    return s.out;
}

typedef struct {
    const attention_layout *layout;
    tensor *x, *qkv, *gates;
} split_saved;

/* Copies `width` columns from x to one of its parts; or backward, their gradient to x's. */
static void move_columns(tape *t, const tensor *x, int64_t x_column, const tensor *part, int64_t part_column,
                         int64_t width, bool backward) {
    device *on = t->device;
    if (backward)
        LAUNCH(on, copy_columns, .rows = x->rows, .width = width, .stride = part->width, .out_stride = x->width,
               .x = part->grad ? activation_at(on, part->grad, part_column) : NULL,
               .out = activation_at(on, x->grad, x_column));
    else
        LAUNCH(on, copy_columns, .rows = x->rows, .width = width, .stride = x->width, .out_stride = part->width,
               .x = activation_at(on, x->data, x_column), .out = activation_at(on, part->data, part_column));
}

static void move_parts(tape *t, const split_saved *s, bool backward) {
    const int64_t width = s->layout->head_width, queries = s->gates->width;
    for (int64_t column = 0; column < queries; column += width) {
        move_columns(t, s->x, 2 * column, s->qkv, column, width, backward);
        move_columns(t, s->x, 2 * column + width, s->gates, column, width, backward);
    }
    move_columns(t, s->x, 2 * queries, s->qkv, queries, s->qkv->width - queries, backward);
}

static void split_backward(tape *t, const void *saved) {
    const split_saved *s = saved;
    bool accumulate;
    tape_grad(t, s->x, &accumulate);
    CHECK(!accumulate);
    move_parts(t, s, true);
}

tensor *op_split_gates(tape *t, tensor *x, const attention_layout *layout, tensor **gates) {
    const int64_t queries = layout->heads * layout->head_width;
    CHECK(!layout->interleaved && x->width == queries + attention_qkv_width(layout));
    tape_read(t, x);
    split_saved s = {layout, x, .qkv = tape_tensor(t, x->rows, x->width - queries)};
    *gates = s.gates = tape_tensor(t, x->rows, queries);
    move_parts(t, &s, false);
    s.qkv->needs_grad = s.gates->needs_grad = x->needs_grad && t->recording;
    RECORD(t, x->needs_grad, NULL, split_backward, s);
    return s.qkv;
}
