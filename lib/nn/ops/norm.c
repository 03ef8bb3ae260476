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
    return (norm_shape){x->rows, part->groups, part->layer->weight->rows, x->width, part->layer->bias != NULL};
}

static void run_part(device *on, const norm_part *part, const tensor *x, const tensor *out) {
    const norm_layer *layer = part->layer;
    LAUNCH(on, normalize, part_shape(part, x), layer->epsilon, activation_at(on, x->data, part->column),
           parameter_values(layer->weight), parameter_values(layer->bias), activation_at(on, out->data, part->column),
           part->statistics);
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

static void part_backward(tape *t, const norm_saved *s, const norm_part *part, bool accumulate) {
    device *on = t->device;
    const parameter *weight = part->layer->weight;
    int64_t workspace_bytes = SUM_PARTS * weight->rows * (int64_t)sizeof(float);
    float *workspace = device_take(on, workspace_bytes);
    LAUNCH(on, normalize_grad, part_shape(part, s->x), activation_at(on, s->x->data, part->column),
           parameter_values(weight), part->statistics, activation_at(on, s->out->grad, part->column),
           activation_at(on, s->x->grad, part->column), accumulate, tape_unscale(t), parameter_gradient(weight),
           workspace);
    device_release(on, workspace, workspace_bytes);
}

static void norm_backward(tape *t, const void *saved) {
    const norm_saved *s = saved;
    bool accumulate;
    tape_grad(t, s->x, &accumulate);
    part_backward(t, s, &s->parts[0], accumulate);
    bias_backward(t, s->parts[0].layer->bias, s->out);
}

tensor *op_norm(tape *t, tensor *x, const norm_layer *layer) {
    norm_saved s = {.x = x, .out = tape_tensor(t, x->rows, x->width)};
    s.parts[0] = part_forward(t, &s, layer, 0, 1);
    s.out->read_once = true;
    s.out->recipe = (tensor_recipe){repeat_norm, x, layer};
    RECORD(t, x->needs_grad || parameter_trains(layer->weight), s.out, norm_backward, s);
    return s.out;
}

static void copy_values(tape *t, const norm_saved *s, const activation *from, activation *to) {
    int64_t width = s->parts[1].groups * s->parts[1].layer->weight->rows, column = s->x->width - width;
    LAUNCH(t->device, copy_columns, s->x->rows, width, s->x->width, activation_at(t->device, from, column),
           activation_at(t->device, to, column));
}

static void head_norm_backward(tape *t, const void *saved) {
    const norm_saved *s = saved;
    bool accumulate;
    tape_grad(t, s->x, &accumulate);
    CHECK(!accumulate);
    for (const norm_part *part = s->parts; part < s->parts + COUNT(s->parts); part++) {
        partial_gradient_begin(t, part->layer->weight); /* all heads share it, and a rank may have only some */
        part_backward(t, s, part, false);
        partial_gradient_end(t, part->layer->weight);
    }
    copy_values(t, s, s->out->grad, s->x->grad);
}

tensor *op_head_norm(tape *t, tensor *qkv, const attention_layout *layout, const norm_layer *query_norm,
                     const norm_layer *key_norm) {
    norm_saved s = {.x = qkv, .out = tape_tensor(t, qkv->rows, qkv->width)};
    s.parts[0] = part_forward(t, &s, query_norm, 0, layout->heads);
    s.parts[1] = part_forward(t, &s, key_norm, layout->heads * layout->head_width, layout->kv_heads);
    copy_values(t, &s, qkv->data, s.out->data);
    RECORD(t, qkv->needs_grad || parameter_trains(query_norm->weight), s.out, head_norm_backward, s);
    return s.out;
}
