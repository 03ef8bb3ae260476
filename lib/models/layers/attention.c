#include "models/layers/attention.h"

#include "nn/ops/cached.h"
#include "nn/ops/mixers.h"

static int64_t keys_width(const attention_layer *layer) {
    return layer->layout.kv_heads * layer->layout.head_width;
}

static tensor *append_keys(tape *t, const attention_layer *layer, tensor *qk) {
    const column_range keys = {qk, qk->width - keys_width(layer), keys_width(layer)};
    return op_join_columns(t, (column_range){consume(qk), 0, qk->width}, keys);
}

static tensor *share_keys_and_values(tape *t, const attention_layer *layer, tensor *own) {
    const int64_t width = 2 * keys_width(layer);
    if (layer->reuses_kv)
        return op_join_columns(t, (column_range){consume(own), 0, own->width},
                               (column_range){blocks_carried(t, layer->shared_kv), 0, width});
    blocks_carry(t, layer->shared_kv, op_columns(t, own, own->width - width, width));
    return own;
}

static tensor *attend(tape *t, const attention_layer *layer, tensor *qkv) {
    if (t->rows->cache)
        return op_cached_attention(t, consume(qkv), &layer->layout, layer->sinks, layer->cached);
    if (layer->shared_kv)
        qkv = share_keys_and_values(t, layer, qkv);
    return op_attention(t, consume(qkv), &layer->layout, layer->sinks, layer->dropout);
}

tensor *attention_apply(tape *t, const attention_layer *layer, tensor *x, tensor *residual) {
    tensor *qkv = op_linear(t, x, &layer->qkv, NULL), *gates = NULL;
    if (layer->gated)
        qkv = op_split_gates(t, consume(qkv), &layer->layout, &gates);
    if (layer->keys_are_values && !layer->reuses_kv)
        qkv = append_keys(t, layer, qkv);
    if (layer->query_norm.weight)
        qkv = op_head_norm(t, consume(qkv), &layer->projected, &layer->query_norm, &layer->key_norm,
                           layer->normalizes_values ? &layer->value_norm : NULL);
    if (layer->rope.table)
        qkv = op_rope(t, consume(qkv), &layer->projected, &layer->rope);
    tensor *mixed = attend(t, layer, qkv);
    if (gates)
        mixed = op_gate_apart(t, consume(gates), consume(mixed), GATE_SIGMOID);
    if (layer->output.on_targets)
        mixed = op_pick_targets(t, consume(mixed));
    return op_linear_dropout(t, consume(mixed), &layer->output, layer->output_dropout, residual);
}

static attention_layout heads_of_rank(parallel_rank place, attention_layout whole) {
    attention_layout own = whole;
    own.heads = rank_share(place, whole.heads);
    own.kv_heads = rank_share(place, whole.kv_heads);
    own.heads_before = (int32_t)rank_first(place, whole.heads);
    own.heads_after = (int32_t)(whole.heads - own.heads - own.heads_before);
    CHECK(own.kv_heads * MAX(place.size, 1) == whole.kv_heads);
    return own;
}

static norm_layer declare_head_norm(const scope *in, const attention_options *options, const char *name,
                                    int64_t heads) {
    const int64_t width = options->layout.head_width;
    return options->norms_span_heads ? norm_declare_split(in, name, heads * width, options->head_norm)
                                     : norm_declare(in, name, width, options->head_norm);
}

static void declare_sharing(const scope *in, attention_layer *layer, const attention_options *options) {
    CHECK(options->shared_kv || !options->reuses_kv);
    CHECK(!options->qkv || !(options->shared_kv || options->keys_are_values));
    layer->keys_are_values = options->keys_are_values;
    layer->shared_kv = options->shared_kv;
    layer->reuses_kv = options->reuses_kv;
    layer->projected = layer->layout;
    page_part *shared = options->shared_kv ? &in->model->carried_pages[options->shared_kv - 1] : &layer->cached;
    if (!options->reuses_kv)
        *shared = cache_plan_add_attention(&in->model->cache, &layer->layout);
    layer->cached = *shared;
    if (!options->reuses_kv)
        return;
    layer->projected.kv_heads = 0;
    declare_unused(in, options->key);
    declare_unused(in, options->value);
    if (options->key_norm)
        declare_unused(in, options->key_norm);
}

void attention_declare(const scope *in, attention_layer *layer, const attention_options *options) {
    const attention_layout *whole = &options->layout;
    const int64_t width = in->model->architecture->width;
    const int64_t queries = whole->heads * whole->head_width, keys = whole->kv_heads * whole->head_width;
    CHECK((options->qkv && queries == keys) || (!whole->interleaved && !options->transposed));
    CHECK(!(options->qkv && options->gated));
    layer->layout = heads_of_rank(in->model->parameters.place, *whole);
    declare_sharing(in, layer, options);
    layer->rope = options->rope;
    layer->gated = options->gated;
    layer->dropout = declare_dropout(in, options->dropout_name, options->dropout);
    layer->output_dropout = declare_dropout(in, options->output, options->output_dropout);
    layer->qkv.transposed = layer->output.transposed = options->transposed;
    if (options->qkv && queries != keys)
        layer->qkv.sections = (row_sections){{queries, keys, keys}};
    if (options->qkv)
        declare_linear(in, &layer->qkv, whole->interleaved || queries != keys ? SHARE_OUTPUTS : SHARE_THIRDS, width,
                       options->qkv_bias, MODULES({options->qkv, queries + 2 * keys, 0}));
    else /* the list ends at the first module without a name */
        declare_linear(in, &layer->qkv, SHARE_OUTPUTS, width, options->qkv_bias,
                       MODULES({options->query, options->gated ? 2 * queries : queries, 0},
                               {options->reuses_kv ? NULL : options->key, keys, 0},
                               {options->keys_are_values ? NULL : options->value, keys, 0}));
    CHECK(options->query_norm || !options->normalizes_values);
    if (options->query_norm) {
        CHECK(options->head_norm.kind == NORM_RMS || options->head_norm.kind == NORM_OFFSET);
        layer->query_norm = declare_head_norm(in, options, options->query_norm, whole->heads);
        if (!options->reuses_kv)
            layer->key_norm = declare_head_norm(in, options, options->key_norm, whole->kv_heads);
        layer->value_norm = (norm_layer){.epsilon = options->head_norm.epsilon};
        layer->normalizes_values = options->normalizes_values;
    }
    if (options->sinks)
        layer->sinks = declare_split_vector(in, options->sinks, whole->heads, INIT_NORMAL);
    declare_linear(in, &layer->output, SHARE_INPUTS, queries, options->output_bias,
                   MODULES({options->output, width, options->output_gain}));
}
