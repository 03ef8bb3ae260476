/* The ops that know about positions and records. */
#include "nn/ops/cached.h"

typedef struct {
    const attention_layout *layout;
    const rope_tables *rope;
    tensor *qkv, *out;
    tensor_recipe of_qkv;
} rope_saved;

static void rotate_heads(tape *t, const rope_saved *s, const float *table, int64_t heads, activation *x, bool reverse) {
    LAUNCH(t->device, rope, .rows = s->qkv->rows, .heads = heads, .head_width = s->layout->head_width,
           .width = s->rope->width, .stride = s->qkv->width, .positions = t->rows->positions.index, .table = table,
           .long_table = s->rope->long_table, .short_tokens = s->rope->short_tokens, .reverse = reverse, .x = x,
           .lengths = t->rows->cache ? kv_cache_whole_lengths(t->rows->cache) : NULL);
}

static void rotate(tape *t, const rope_saved *s, activation *x, bool reverse) {
    const int64_t apart = s->rope->query_table ? s->layout->heads : 0;
    if (apart)
        rotate_heads(t, s, s->rope->query_table, apart, x, reverse);
    rotate_heads(t, s, s->rope->table, s->layout->heads + s->layout->kv_heads - apart,
                 activation_at(t->device, x, apart * s->layout->head_width), reverse);
}

static void copy_rows(tape *t, const tensor *like, const activation *from, activation *to) {
    LAUNCH(t->device, copy_columns, .rows = like->rows, .width = like->width, .stride = like->width, .x = from,
           .out = to);
}

static void rope_backward(tape *t, const void *saved) {
    const rope_saved *s = saved;
    rotate(t, s, s->out->grad, true);
    tape_give_grad(t, s->qkv, &s->out->grad);
}

static void repeat_rope(tape *t, const tensor *out) {
    const rope_saved *s = recipe_saved(t, out);
    tensor unrotated = *out;
    unrotated.recipe = s->of_qkv;
    unrotated.recipe.run(t, &unrotated);
    rotate(t, s, out->data, false);
}

tensor *op_rope(tape *t, tensor *qkv, const attention_layout *layout, const rope_tables *rope) {
    CHECK(!layout->interleaved && !(rope->query_table && rope->long_table));
    tape_read(t, qkv);
    const activation *values = qkv->data;
    const rope_saved s = {layout, rope, qkv, tape_tensor_reusing(t, qkv), qkv->recipe};
    if (s.out->data != values)
        copy_rows(t, qkv, values, s.out->data);
    rotate(t, &s, s.out->data, false);
    RECORD(t, qkv->needs_grad, s.out, rope_backward, s);
    if (s.of_qkv.run)
        tensor_repeats_record(t, s.out, repeat_rope);
    return s.out;
}

typedef struct {
    const attention_layout *layout;
    const parameter *sinks;
    dropout_site dropout;
    tensor *qkv, *out;
    float *log_sum;
} attention_saved;

/* A library keeps a record's scores only if the workspace has room for them. Chunks mean that memory is short. */
static int64_t longest_with_room(const tape *t) {
    const int64_t longest = t->rows->capacity.record_tokens;
    return t->device->traits.has_libraries && t->chunk_tokens ? MIN(longest, t->chunk_tokens) : longest;
}

/* With a workspace for the largest batch, so that its size never changes. */
static attention_args begin_attention(tape *t, const attention_saved *s, bool gradient) {
    const ragged_batch *rows = t->rows;
    const ragged_shape *now = &rows->shape;
    const attention_shape largest = {.layout = *s->layout,
                                     .tokens = rows->capacity.tokens,
                                     .records = rows->capacity.tokens,
                                     .longest_record = longest_with_room(t)};
    attention_args args = {.shape = {.layout = *s->layout,
                                     .tokens = now->tokens,
                                     .records = now->records,
                                     .longest_record = now->longest_record},
                           .offsets = rows->offsets,
                           .mask = tape_mask(t, s->dropout),
                           .qkv = s->qkv->data,
                           .sinks = parameter_values(s->sinks),
                           .out = s->out->data,
                           .log_sum = s->log_sum};
    args.workspace_floats = t->device->kernels.attention_workspace_floats(t->device, &largest, gradient);
    args.workspace = device_take(t->device, args.workspace_floats * (int64_t)sizeof(float));
    t->flops += (gradient ? 8 : 4) * (double)s->out->width * (double)ragged_visible_pairs(rows, s->layout);
    return args;
}

static void end_attention(tape *t, const attention_args *args) {
    device_release(t->device, args->workspace, args->workspace_floats * (int64_t)sizeof(float));
}

static void attention_backward(tape *t, const void *saved) {
    const attention_saved *s = saved;
    tape_restore(t, s->qkv);
    attention_grad_args args = {.forward = begin_attention(t, s, true),
                                .out_grad = s->out->grad,
                                .factor = tape_unscale(t),
                                .sinks_grad = parameter_gradient(s->sinks)};
    args.qkv_grad = device_take(t->device, s->qkv->bytes);
    t->device->kernels.attention_grad(t->device, &args);
    end_attention(t, &args.forward);
    tape_give_grad(t, s->qkv, &args.qkv_grad);
}

tensor *op_attention(tape *t, tensor *qkv, const attention_layout *layout, const parameter *sinks,
                     dropout_site dropout) {
    CHECK(!(layout->bidirectional && layout->alibi) && !t->rows->cache);
    const bool needs_grad = qkv->needs_grad || parameter_trains(sinks);
    tape_save_or_remake(t, qkv, needs_grad);
    dropout.first_part = (uint32_t)layout->heads_before;
    attention_saved s = {layout, sinks, dropout, qkv,
                         .out = tape_tensor(t, qkv->rows, layout->heads * layout->head_width)};
    tape_save_if(t, s.out, needs_grad);
    s.log_sum = tape_scratch(t, layout->heads * (int64_t)sizeof(float));
    attention_args args = begin_attention(t, &s, false);
    t->device->kernels.attention(t->device, &args);
    end_attention(t, &args);
    RECORD(t, needs_grad, s.out, attention_backward, s);
    return s.out;
}

tensor *op_cached_attention(tape *t, tensor *qkv, const attention_layout *layout, const parameter *sinks,
                            page_part part) {
    device *on = t->device;
    const kv_cache *cache = t->rows->cache;
    CHECK(!layout->bidirectional && !t->recording);
    tape_read(t, qkv);
    tensor *out = tape_tensor(t, qkv->rows, layout->heads * layout->head_width);
    const paged_tokens in = {kv_cache_records(cache), *layout, qkv->data, qkv->width, kv_cache_pages(cache, part)};
    if (qkv->width > out->width)
        on->kernels.store_pages(on, &in);
    const int64_t floats = on->settings.threads * paged_workspace_floats(layout, t->rows->capacity.record_tokens);
    float *workspace = on->traits.has_own_memory ? NULL : tape_scratch_bytes(t, floats * (int64_t)sizeof(float));
    LAUNCH(on, paged_attention, .in = in, .sinks = parameter_values(sinks), .out = out->data, .workspace = workspace);
    tape_record(t, false, NULL, NULL, NULL, 0);
    return out;
}
