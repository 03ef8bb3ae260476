#include "nn/ops/delta_rule.h"

#include "nn/cache/kv_cache.h"

typedef struct {
    const delta_rule_layer *layer;
    tensor *qkv, *ab, *out;
} delta_saved;

/* With a workspace for the largest batch, so that its size never changes. */
static delta_rule_args begin_rule(tape *t, const delta_saved *s, bool gradient) {
    const ragged_batch *rows = t->rows;
    const ragged_shape *now = &rows->shape;
    const delta_layout *layout = &s->layer->layout;
    const delta_shape largest = {.layout = *layout,
                                 .tokens = rows->capacity.tokens,
                                 .records = rows->capacity.tokens,
                                 .longest_record = rows->capacity.record_tokens};
    delta_rule_args args = {.shape = {*layout, now->tokens, now->records, now->longest_record},
                            .offsets = rows->offsets,
                            .qkv = s->qkv->data,
                            .ab = s->ab->data,
                            .a_log = parameter_values(s->layer->a_log),
                            .dt_bias = parameter_values(s->layer->dt_bias)};
    args.workspace_floats = t->device->kernels.delta_workspace_floats(t->device, &largest, gradient);
    args.workspace = device_take(t->device, args.workspace_floats * (int64_t)sizeof(float));
    /* The recurrence's three products with the state. What the chunks add to them is not counted. */
    t->flops += (gradient ? 12 : 6) * (double)delta_state_floats(layout) * (double)(now->tokens - rows->fillers.tokens);
    return args;
}

static void end_rule(tape *t, const delta_rule_args *args) {
    device_release(t->device, args->workspace, args->workspace_floats * (int64_t)sizeof(float));
}

static void pass_grad(tape *t, tensor *x, activation *grad) {
    if (x->needs_grad)
        tape_give_grad(t, x, &grad);
    else
        device_release(t->device, grad, x->bytes);
}

static void delta_rule_backward(tape *t, const void *saved) {
    const delta_saved *s = saved;
    tape_restore(t, s->qkv);
    delta_rule_grad_args args = {.forward = begin_rule(t, s, true),
                                 .out_grad = s->out->grad,
                                 .factor = tape_unscale(t),
                                 .a_log_grad = parameter_gradient(s->layer->a_log),
                                 .dt_bias_grad = parameter_gradient(s->layer->dt_bias)};
    args.qkv_grad = device_take(t->device, s->qkv->bytes);
    args.ab_grad = device_take(t->device, s->ab->bytes);
    t->device->kernels.delta_rule_grad(t->device, &args);
    end_rule(t, &args.forward);
    pass_grad(t, s->qkv, args.qkv_grad);
    pass_grad(t, s->ab, args.ab_grad);
}

static void run_rule(tape *t, const delta_saved *s) {
    delta_rule_args args = begin_rule(t, s, false);
    args.out = s->out->data;
    t->device->kernels.delta_rule(t->device, &args);
    end_rule(t, &args);
}

static void resume_rule(tape *t, const delta_saved *s) {
    const kv_cache *cache = t->rows->cache;
    LAUNCH(t->device, resume_delta_rule, .of = kv_cache_records(cache), .layout = s->layer->layout, .qkv = s->qkv->data,
           .ab = s->ab->data, .a_log = parameter_values(s->layer->a_log),
           .dt_bias = parameter_values(s->layer->dt_bias), .states = kv_cache_states(cache, s->layer->cached_state),
           .out = s->out->data);
}

tensor *op_delta_rule(tape *t, tensor *qkv, tensor *ab, const delta_rule_layer *layer) {
    const delta_layout *layout = &layer->layout;
    CHECK(layout->key_width <= DELTA_MOST_KEY_WIDTH && layout->value_heads % layout->key_heads == 0);
    CHECK(qkv->width == delta_qkv_width(layout) && ab->width == 2 * layout->value_heads);
    const bool needed =
        qkv->needs_grad || ab->needs_grad || parameter_trains(layer->a_log) || parameter_trains(layer->dt_bias);
    tape_save_or_remake(t, qkv, needed);
    tape_save_if(t, ab, needed);
    const delta_saved s = {layer, qkv, ab, tape_tensor(t, qkv->rows, layout->value_heads * layout->value_width)};
    (t->rows->cache ? resume_rule : run_rule)(t, &s);
    RECORD(t, needed, s.out, delta_rule_backward, s);
    return s.out;
}
