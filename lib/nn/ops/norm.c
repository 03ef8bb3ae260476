#include "nn/ops/ops.h"
#include "nn/ops/products.h"
#include "nn/ops/split.h"

/* A norm over `groups` runs of a row, from `column` on. */
typedef struct {
    const norm_layer *layer; /* NULL if the columns are only copied */
    int32_t column, groups, width;
    norm_statistics *statistics;
} norm_part;

/* Of `count` columns, which a norm without a weight takes `width` at a time. */
static norm_part part_of(const norm_layer *layer, int64_t column, int64_t count, int64_t width) {
    if (layer->weight)
        width = layer->weight->rows;
    CHECK(count % width == 0);
    return (norm_part){layer, (int32_t)column, (int32_t)(count / width), (int32_t)width, NULL};
}

static int64_t statistics_row_bytes(const norm_part *part) {
    return part->groups * (int64_t)sizeof(norm_statistics);
}

static norm_shape part_shape(const norm_part *part, const tensor *x) {
    return (norm_shape){.rows = x->rows,
                        .groups = part->groups,
                        .width = part->width,
                        .stride = x->width,
                        .centred = part->layer->bias || part->layer->centred,
                        .offset = part->layer->offset};
}

static void run_part(device *on, const norm_part *part, const tensor *x, const tensor *residual, const tensor *out,
                     whole_runs whole) {
    const norm_layer *layer = part->layer;
    LAUNCH(on, normalize, .shape = part_shape(part, x), .epsilon = layer->epsilon,
           .x = activation_at(on, x->data, part->column), .weight = parameter_values(layer->weight),
           .bias = parameter_values(layer->bias), .out = activation_at(on, out->data, part->column),
           .statistics = part->statistics, .addend = residual ? residual->data : NULL, .whole = whole);
}

static void part_backward(tape *t, const norm_part *part, const tensor *x, const tensor *out, activation *x_grad,
                          bool accumulate, whole_runs whole) {
    device *on = t->device;
    const parameter *weight = part->layer->weight;
    int64_t workspace_bytes = (int64_t)sizeof(float) * SUM_PARTS * part->width;
    float *workspace = device_take(on, workspace_bytes);
    LAUNCH(on, normalize_grad, .shape = part_shape(part, x), .x = activation_at(on, x->data, part->column),
           .weight = parameter_values(weight), .statistics = part->statistics,
           .out_grad = activation_at(on, out->grad, part->column), .x_grad = activation_at(on, x_grad, part->column),
           .accumulate = accumulate, .factor = tape_unscale(t), .weight_grad = parameter_gradient(weight),
           .workspace = workspace, .whole = whole);
    device_release(on, workspace, workspace_bytes);
}

/* ---- A layer's norm ---- */

typedef struct {
    tensor *x, *residual, *out;
    norm_part part;
} norm_saved;

static void repeat_sum(tape *t, const tensor *out) {
    const norm_saved *s = recipe_saved(t, out);
    run_part(t->device, &s->part, s->x, s->residual, out, (whole_runs){0});
}

static void repeat_norm(tape *t, const tensor *out) {
    tape_restore(t, out->recipe.x);
    norm_part part = part_of(out->recipe.layer, 0, out->width, out->width);
    const int64_t bytes = t->rows->capacity.tokens * statistics_row_bytes(&part);
    part.statistics = device_take(t->device, bytes);
    run_part(t->device, &part, out->recipe.x, NULL, out, (whole_runs){0});
    device_release(t->device, part.statistics, bytes);
}

static void norm_backward(tape *t, const void *saved) {
    const norm_saved *s = saved;
    tape_restore(t, s->x);
    bool accumulate;
    activation *x_grad = tape_grad(t, s->x, &accumulate);
    part_backward(t, &s->part, s->x, s->out, x_grad, accumulate, (whole_runs){0});
    bias_backward(t, s->part.layer->bias, s->out);
    if (s->residual && s->residual->needs_grad)
        tape_give_grad(t, s->residual, &s->out->grad);
}

tensor *op_norm_add(tape *t, tensor *x, const norm_layer *layer, tensor *residual) {
    /* Between two branches, the residual stream follows from tensors that are saved anyway. */
    tape_save_if(t, x, residual || x->recipe.run != repeat_sum || t->keeps_results);
    tape_read(t, residual);
    norm_saved s = {x, residual, tape_tensor(t, x->rows, x->width), part_of(layer, 0, x->width, x->width)};
    CHECK(!layer->bias || s.part.groups == 1);
    s.part.statistics = tape_scratch(t, statistics_row_bytes(&s.part));
    run_part(t->device, &s.part, x, residual, s.out, (whole_runs){0});
    if (!residual)
        s.out->recipe = (tensor_recipe){repeat_norm, x, .layer = layer};
    RECORD(t, x->needs_grad || parameter_trains(layer->weight) || (residual && residual->needs_grad), s.out,
           norm_backward, s);
    if (residual && residual->saved)
        tensor_repeats_record(t, s.out, repeat_sum);
    return s.out;
}

tensor *op_norm(tape *t, tensor *x, const norm_layer *layer) {
    return op_norm_add(t, x, layer, NULL);
}

/* ---- The norms of attention's heads ---- */

enum { HEAD_PARTS = 3 };

typedef struct {
    tensor *x, *out;
    norm_part parts[HEAD_PARTS];
} head_norm_saved;

static norm_part head_part(const norm_layer *layer, int64_t column, int64_t count, int64_t width) {
    if (layer && count)
        return part_of(layer, column, count, width);
    return (norm_part){NULL, (int32_t)column, (int32_t)(count / width), (int32_t)width, NULL};
}

/* Whether the norm spans the heads of all ranks. */
static bool is_shared(const norm_part *part) {
    return part->layer && part->layer->weight && is_split(part->layer->weight);
}

static int64_t sums_bytes(const tape *t) {
    return HEAD_PARTS * t->rows->capacity.tokens * (int64_t)sizeof(float);
}

/* Fills in `whole` for the shared norms, in one sum over the ranks. Returns a buffer of sums_bytes, or NULL. */
static float *sum_over_ranks(tape *t, const head_norm_saved *s, const activation *out_grad,
                             whole_runs whole[HEAD_PARTS]) {
    device *on = t->device;
    float *sums = NULL;
    int64_t count = 0;
    for (const norm_part *part = s->parts; part < s->parts + HEAD_PARTS; part++) {
        if (!is_shared(part))
            continue;
        sums = sums ? sums : device_take(on, sums_bytes(t));
        LAUNCH(on, norm_sums, .shape = part_shape(part, s->x), .x = activation_at(on, s->x->data, part->column),
               .out_grad = out_grad ? activation_at(on, out_grad, part->column) : NULL,
               .weight = parameter_values(part->layer->weight), .out = sums + count);
        whole[part - s->parts] = (whole_runs){sums + count, part->layer->weight->whole_rows};
        count += s->x->rows;
    }
    if (sums)
        all_reduce_floats(t->tensor_group, sums, count);
    return sums;
}

static void copy_part(tape *t, const norm_part *part, const tensor *like, const activation *from, activation *to) {
    if (part->groups)
        LAUNCH(t->device, copy_columns, .rows = like->rows, .width = (int64_t)part->groups * part->width,
               .stride = like->width, .x = activation_at(t->device, from, part->column),
               .out = activation_at(t->device, to, part->column));
}

static void head_norm_backward(tape *t, const void *saved) {
    const head_norm_saved *s = saved;
    activation *x_grad = device_take(t->device, s->x->bytes);
    whole_runs whole[HEAD_PARTS] = {0};
    float *sums = sum_over_ranks(t, s, s->out->grad, whole);
    for (const norm_part *part = s->parts; part < s->parts + HEAD_PARTS; part++) {
        if (!part->layer) {
            copy_part(t, part, s->x, s->out->grad, x_grad);
            continue;
        }
        const parameter *replicated = is_shared(part) ? NULL : part->layer->weight;
        partial_gradient_begin(t, replicated); /* all heads use it, and a rank may have only some */
        part_backward(t, part, s->x, s->out, x_grad, false, whole[part - s->parts]);
        partial_gradient_end(t, replicated);
    }
    device_release(t->device, sums, sums_bytes(t));
    tape_give_grad(t, s->x, &x_grad);
}

static void run_head_norm(tape *t, const head_norm_saved *s, const tensor *out) {
    whole_runs whole[HEAD_PARTS] = {0};
    float *sums = sum_over_ranks(t, s, NULL, whole);
    for (const norm_part *part = s->parts; part < s->parts + HEAD_PARTS; part++) {
        if (part->layer)
            run_part(t->device, part, s->x, NULL, out, whole[part - s->parts]);
        else
            copy_part(t, part, s->x, s->x->data, out->data);
    }
    device_release(t->device, sums, sums_bytes(t));
}

static void repeat_head_norm(tape *t, const tensor *out) {
    run_head_norm(t, recipe_saved(t, out), out);
}

tensor *op_head_norm(tape *t, tensor *qkv, const attention_layout *layout, const norm_layer *query_norm,
                     const norm_layer *key_norm, const norm_layer *value_norm) {
    const int64_t width = layout->head_width, queries = layout->heads * width, keys = layout->kv_heads * width;
    CHECK(!layout->interleaved && qkv->width == queries + 2 * keys);
    tape_save(t, qkv);
    head_norm_saved s = {qkv,
                         tape_tensor(t, qkv->rows, qkv->width),
                         {head_part(query_norm, 0, queries, width), head_part(key_norm, queries, keys, width),
                          head_part(value_norm, queries + keys, keys, width)}};
    bool needed = qkv->needs_grad, is_local = true;
    for (norm_part *part = s.parts; part < s.parts + HEAD_PARTS; part++) {
        if (!part->layer)
            continue;
        CHECK(!part->layer->bias);
        part->statistics = tape_scratch(t, statistics_row_bytes(part));
        needed |= parameter_trains(part->layer->weight);
        is_local &= !is_shared(part);
    }
    run_head_norm(t, &s, s.out);
    RECORD(t, needed, s.out, head_norm_backward, s);
    if (is_local) /* else repeating it would cost another sum over the ranks */
        tensor_repeats_record(t, s.out, repeat_head_norm);
    return s.out;
}
