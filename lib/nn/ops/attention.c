/* The ops that know about positions and records. */
#include "nn/ops/ops.h"

typedef struct {
    const attention_layout *layout;
    const float *table;
    tensor *qkv;
} rope_saved;

static void rotate(tape *t, const rope_saved *s, activation *x, bool reverse) {
    LAUNCH(t->device, rope, s->qkv->rows, s->layout->heads + s->layout->kv_heads, s->layout->head_width, s->qkv->width,
           t->rows->positions.index, s->table, reverse, x);
}

static void rope_backward(tape *t, const void *saved) {
    const rope_saved *s = saved;
    rotate(t, s, s->qkv->grad, true);
}

void op_rope(tape *t, tensor *qkv, const attention_layout *layout, const float *table) {
    rope_saved s = {layout, table, qkv};
    rotate(t, &s, qkv->data, false);
    RECORD(t, qkv->needs_grad, qkv, rope_backward, s);
}

typedef struct {
    const attention_layout *layout;
    dropout_site dropout;
    tensor *qkv, *out;
    float *log_sum;
} attention_saved;

/* With a workspace for the largest batch, so that its size never changes. */
static attention_args begin_attention(tape *t, const attention_saved *s, bool gradient) {
    const ragged_batch *rows = t->rows;
    const ragged_shape *now = &rows->shape;
    const attention_shape largest = {*s->layout, rows->capacity.tokens, rows->capacity.tokens,
                                     rows->capacity.record_tokens, 0};
    attention_args args = {{*s->layout, now->past + now->tokens, now->records, now->longest_record, now->past},
                           rows->offsets,
                           tape_mask(t, s->dropout),
                           s->qkv->data,
                           s->out->data,
                           .log_sum = s->log_sum};
    args.workspace_floats = t->device->kernels.attention_workspace_floats(t->device, &largest, gradient);
    args.workspace = device_take(t->device, args.workspace_floats * (int64_t)sizeof(float));
    t->flops += (gradient ? 8 : 4) * (double)s->out->width * (double)ragged_visible_pairs(rows, s->layout->window);
    return args;
}

static void end_attention(tape *t, const attention_args *args) {
    device_release(t->device, args->workspace, args->workspace_floats * (int64_t)sizeof(float));
}

static void attention_backward(tape *t, const void *saved) {
    const attention_saved *s = saved;
    attention_grad_args args = {begin_attention(t, s, true), s->out->grad, device_take(t->device, s->qkv->bytes)};
    t->device->kernels.attention_grad(t->device, &args);
    end_attention(t, &args.forward);
    tape_give_grad(t, s->qkv, &args.qkv_grad);
}

/* This layer's rows of all tokens so far. */
static const activation *extend_cache(tape *t, const tensor *qkv) {
    ragged_batch *rows = t->rows;
    if (rows->next_cached == rows->cache.count)
        PUSH(&rows->cache,
             device_take(t->device, activation_bytes(t->device, rows->capacity.record_tokens * qkv->width)));
    activation *kept = rows->cache.items[rows->next_cached++];
    LAUNCH(t->device, copy_columns, qkv->rows, qkv->width, qkv->width, qkv->data,
           activation_at(t->device, kept, rows->shape.past * qkv->width));
    return kept;
}

tensor *op_attention(tape *t, tensor *qkv, const attention_layout *layout, dropout_site dropout) {
    dropout.first_part = (uint32_t)layout->heads_before;
    attention_saved s = {layout, dropout, qkv, .out = tape_tensor(t, qkv->rows, layout->heads * layout->head_width)};
    s.log_sum = tape_scratch(t, layout->heads * (int64_t)sizeof(float));
    attention_args args = begin_attention(t, &s, false);
    if (t->rows->caching)
        args.qkv = extend_cache(t, qkv);
    t->device->kernels.attention(t->device, &args);
    end_attention(t, &args);
    RECORD(t, qkv->needs_grad, s.out, attention_backward, s);
    return s.out;
}
