/* The ops that know about positions and records. */
#include "nn/ops.h"

typedef struct {
    const attention_layout *layout;
    const float *table;
    const ragged_batch *rows;
    tensor *qkv;
} rope_saved;

static void rotate(tape *t, const rope_saved *s, float *x, bool reverse) {
    LAUNCH(t->device, rope, s->qkv->rows, s->layout->heads + s->layout->kv_heads, s->layout->head_width, s->qkv->width,
           s->rows->positions, s->table, reverse, x);
}

static void rope_backward(tape *t, const void *saved) {
    const rope_saved *s = saved;
    rotate(t, s, s->qkv->grad, true);
}

void op_rope(tape *t, tensor *qkv, const attention_layout *layout, const float *table, const ragged_batch *rows) {
    rope_saved s = {layout, table, rows, qkv};
    rotate(t, &s, qkv->data, false);
    RECORD(t, rope_backward, s);
}

typedef struct {
    attention_shape shape;
    const ragged_batch *rows;
    tensor *qkv, *out, *log_sum;
} attention_saved;

/* For the largest batch, so that the size never changes. */
static int64_t workspace_bytes(const tape *t, const attention_saved *s, bool gradient) {
    attention_shape largest = s->shape;
    largest.tokens = largest.records = s->rows->token_capacity;
    largest.longest_record = s->rows->record_capacity;
    return t->device->kernels.attention_workspace_floats(t->device, &largest, gradient) * (int64_t)sizeof(float);
}

static void attention_backward(tape *t, const void *saved) {
    const attention_saved *s = saved;
    int64_t bytes = workspace_bytes(t, s, true);
    float *workspace = device_take(t->device, bytes), *grad = device_take(t->device, s->qkv->bytes);
    LAUNCH(t->device, attention_grad, s->shape, s->rows->offsets, s->qkv->data, s->out->data, s->log_sum->data,
           s->out->grad, grad, workspace);
    device_release(t->device, workspace, bytes);
    tape_give_grad(t, s->qkv, &grad);
}

tensor *op_attention(tape *t, tensor *qkv, const attention_layout *layout, const ragged_batch *rows) {
    attention_saved s = {
        .shape = {rows->tokens, rows->records, rows->longest_record, layout->heads, layout->kv_heads,
                  layout->head_width, layout->window},
        .rows = rows,
        .qkv = qkv,
    };
    s.out = tape_tensor(t, rows->tokens, layout->heads * layout->head_width);
    s.log_sum = tape_tensor(t, rows->tokens, layout->heads);
    int64_t bytes = workspace_bytes(t, &s, false);
    float *workspace = device_take(t->device, bytes);
    LAUNCH(t->device, attention, s.shape, rows->offsets, qkv->data, s.out->data, s.log_sum->data, workspace);
    device_release(t->device, workspace, bytes);
    t->flops += 4 * (double)s.out->width * (double)ragged_visible_pairs(rows, layout->window);
    RECORD(t, attention_backward, s);
    return s.out;
}
