#include "models/layers/attention.h"

tensor *attention_apply(tape *t, const attention_layer *layer, tensor *x, tensor *residual) {
    tensor *qkv = op_linear(t, x, &layer->qkv, NULL);
    if (layer->query_norm.weight)
        qkv = op_head_norm(t, consume(qkv), &layer->layout, &layer->query_norm, &layer->key_norm,
                           layer->normalizes_values ? &layer->value_norm : NULL);
    if (layer->rope.table)
        qkv = op_rope(t, consume(qkv), &layer->layout, &layer->rope);
    tensor *mixed = op_attention(t, consume(qkv), &layer->layout, layer->sinks, layer->dropout);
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

static parameter *declare_sinks(const scope *in, const char *name, int64_t heads) {
    parameter_store *store = &in->model->parameters;
    parameter *sinks = parameters_add_split(store, in->group, 0, (parameter_split){SPLIT_ROWS, 1});
    parameters_add_view(store, sinks, heads, INIT_NORMAL, "%s%s", in->prefix, name);
    return sinks;
}

static norm_layer declare_head_norm(const scope *in, const attention_options *options, const char *name,
                                    int64_t heads) {
    const int64_t width = options->layout.head_width;
    return options->norms_span_heads ? norm_declare_split(in, name, heads * width, options->head_norm)
                                     : norm_declare(in, name, width, options->head_norm);
}

void attention_declare(const scope *in, attention_layer *layer, const attention_options *options) {
    const attention_layout *whole = &options->layout;
    const int64_t width = in->model->architecture->width;
    const int64_t queries = whole->heads * whole->head_width, keys = whole->kv_heads * whole->head_width;
    CHECK((options->qkv && queries == keys) || (!whole->interleaved && !options->transposed));
    layer->layout = heads_of_rank(in->model->parameters.place, *whole);
    layer->rope = options->rope;
    layer->dropout = declare_dropout(in, options->dropout_name, options->dropout);
    layer->output_dropout = declare_dropout(in, options->output, options->output_dropout);
    layer->qkv.transposed = layer->output.transposed = options->transposed;
    if (options->qkv && queries != keys)
        layer->qkv.sections = (row_sections){{queries, keys, keys}};
    if (options->qkv)
        declare_linear(in, &layer->qkv, whole->interleaved || queries != keys ? SHARE_OUTPUTS : SHARE_THIRDS, width,
                       options->qkv_bias, MODULES({options->qkv, queries + 2 * keys, 0}));
    else
        declare_linear(in, &layer->qkv, SHARE_OUTPUTS, width, options->qkv_bias,
                       MODULES({options->query, queries, 0}, {options->key, keys, 0}, {options->value, keys, 0}));
    CHECK(options->query_norm || !options->normalizes_values);
    if (options->query_norm) {
        CHECK(options->head_norm.kind == NORM_RMS || options->head_norm.kind == NORM_OFFSET);
        layer->query_norm = declare_head_norm(in, options, options->query_norm, whole->heads);
        layer->key_norm = declare_head_norm(in, options, options->key_norm, whole->kv_heads);
        layer->value_norm = (norm_layer){.epsilon = options->head_norm.epsilon};
        layer->normalizes_values = options->normalizes_values;
    }
    if (options->sinks)
        layer->sinks = declare_sinks(in, options->sinks, whole->heads);
    declare_linear(in, &layer->output, SHARE_INPUTS, queries, options->output_bias,
                   MODULES({options->output, width, options->output_gain}));
}
