#include "nn/ops/ops.h"
#include "nn/ops/products.h"
#include "nn/ops/split.h"

/* A norm over `groups` runs of a row, from `column` on. */
typedef struct {
    const norm_layer *layer;
    int64_t column, groups;
    norm_statistics *statistics;
} norm_part;

typedef struct {
    tensor *x, *out;
    norm_part parts[2];
} norm_saved;

static norm_shape part_shape(const norm_part *part, const tensor *x) {
    return (norm_shape){.rows = x->rows,
                        .groups = part->groups,
                        .width = part->layer->weight->rows,
                        .stride = x->width,
                        .centred = part->layer->bias != NULL};
}

static void run_part(device *on, const norm_part *part, const tensor *x, const tensor *out) {
    const norm_layer *layer = part->layer;
    LAUNCH(on, normalize, .shape = part_shape(part, x), .epsilon = layer->epsilon,
           .x = activation_at(on, x->data, part->column), .weight = parameter_values(layer->weight),
           .bias = parameter_values(layer->bias), .out = activation_at(on, out->data, part->column),
           .statistics = part->statistics);
}

static norm_part part_forward(tape *t, const norm_saved *s, const norm_layer *layer, int64_t column, int64_t groups) {
    const norm_part part = {layer, column, groups, tape_scratch(t, groups * (int64_t)sizeof(norm_statistics))};
    run_part(t->device, &part, s->x, s->out);
    return part;
}

static void repeat_norm(tape *t, const tensor *out) {
    const int64_t bytes = t->rows->capacity.tokens * (int64_t)sizeof(norm_statistics);
    const norm_part whole = {out->recipe.layer, 0, 1, device_take(t->device, bytes)};
    run_part(t->device, &whole, out->recipe.x, out);
    device_release(t->device, whole.statistics, bytes);
}

static void part_backward(tape *t, const norm_saved *s, const norm_part *part, activation *x_grad, bool accumulate) {
    device *on = t->device;
    const parameter *weight = part->layer->weight;
    int64_t workspace_bytes = SUM_PARTS * weight->rows * (int64_t)sizeof(float);
    float *workspace = device_take(on, workspace_bytes);
    LAUNCH(on, normalize_grad, .shape = part_shape(part, s->x), .x = activation_at(on, s->x->data, part->column),
           .weight = parameter_values(weight), .statistics = part->statistics,
           .out_grad = activation_at(on, s->out->grad, part->column), .x_grad = activation_at(on, x_grad, part->column),
           .accumulate = accumulate, .factor = tape_unscale(t), .weight_grad = parameter_gradient(weight),
           .workspace = workspace);
    device_release(on, workspace, workspace_bytes);
}

static void norm_backward(tape *t, const void *saved) {
    const norm_saved *s = saved;
    bool accumulate;
    activation *x_grad = tape_grad(t, s->x, &accumulate);
    part_backward(t, s, &s->parts[0], x_grad, accumulate);
    bias_backward(t, s->parts[0].layer->bias, s->out);
}

tensor *op_norm(tape *t, tensor *x, const norm_layer *layer) {
    tape_save(t, x);
    norm_saved s = {.x = x, .out = tape_tensor(t, x->rows, x->width)};
    s.parts[0] = part_forward(t, &s, layer, 0, 1);
    s.out->recipe = (tensor_recipe){repeat_norm, x, .layer = layer};
    RECORD(t, x->needs_grad || parameter_trains(layer->weight), s.out, norm_backward, s);
    return s.out;
}

/* Copies the columns of attention's values, which no head norm touches. */
static void copy_values(tape *t, const norm_saved *s, const activation *from, activation *to) {
    int64_t width = s->parts[1].groups * s->parts[1].layer->weight->rows, column = s->x->width - width;
    LAUNCH(t->device, copy_columns, .rows = s->x->rows, .width = width, .stride = s->x->width,
           .x = activation_at(t->device, from, column), .out = activation_at(t->device, to, column));
}

static void head_norm_backward(tape *t, const void *saved) {
    const norm_saved *s = saved;
    activation *x_grad = device_take(t->device, s->x->bytes);
    for (const norm_part *part = s->parts; part < s->parts + COUNT(s->parts); part++) {
        partial_gradient_begin(t, part->layer->weight); /* all heads share it, and a rank may have only some */
        part_backward(t, s, part, x_grad, false);
        partial_gradient_end(t, part->layer->weight);
    }
    copy_values(t, s, s->out->grad, x_grad);
    tape_give_grad(t, s->x, &x_grad);
}

tensor *op_head_norm(tape *t, tensor *qkv, const attention_layout *layout, const norm_layer *query_norm,
                     const norm_layer *key_norm) {
    CHECK(!layout->interleaved);
    tape_save(t, qkv);
    norm_saved s = {.x = qkv, .out = tape_tensor(t, qkv->rows, qkv->width)};
    s.parts[0] = part_forward(t, &s, query_norm, 0, layout->heads);
    s.parts[1] = part_forward(t, &s, key_norm, layout->heads * layout->head_width, layout->kv_heads);
    copy_values(t, &s, qkv->data, s.out->data);
    RECORD(t, qkv->needs_grad || parameter_trains(query_norm->weight), s.out, head_norm_backward, s);
    return s.out;
}
