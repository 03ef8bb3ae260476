#include "models/layers/deltanet.h"

tensor *deltanet_apply(tape *t, const deltanet_layer *layer, tensor *x, tensor *residual) {
    const delta_layout *layout = &layer->rule.layout;
    tensor *projected = op_linear(t, x, &layer->input, NULL);
    tensor *ab = op_columns(t, projected, projected->width - 2 * layout->value_heads, 2 * layout->value_heads);
    tensor *qkv = op_causal_convolution(t, projected, &layer->convolution);
    tensor *mixed = op_delta_rule(t, consume(qkv), consume(ab), &layer->rule);
    mixed = op_gated_norm(t, consume(mixed), consume(projected), &layer->norm);
    return op_linear(t, consume(mixed), &layer->output, residual);
}

static delta_layout heads_of_rank(parallel_rank place, delta_layout whole) {
    delta_layout own = whole;
    own.key_heads = rank_share(place, whole.key_heads);
    own.value_heads = rank_share(place, whole.value_heads);
    CHECK(own.key_heads * MAX(place.size, 1) == whole.key_heads);
    return own;
}

void deltanet_declare(const scope *in, deltanet_layer *layer, const deltanet_options *options) {
    const delta_layout *whole = &options->layout;
    const int64_t width = in->model->architecture->width, heads = whole->value_heads;
    const int64_t channels = delta_qkv_width(whole), values = heads * whole->value_width;
    const int64_t keys = whole->key_heads * whole->key_width;
    const row_sections qkv = {{keys, keys, values}};
    const scope own = scope_within(in, options->name);
    layer->input.sections = qkv;
    declare_linear(&own, &layer->input, SHARE_OUTPUTS, width, false,
                   MODULES({"in_proj_qkv", channels, 0}, {"in_proj_z", values, 0}, {"in_proj_a", heads, 0},
                           {"in_proj_b", heads, 0}));
    layer->convolution.weight = declare_taps(&own, "conv1d", channels, options->taps, qkv);
    layer->convolution.silu = true;
    layer->rule.layout = heads_of_rank(in->model->parameters.place, *whole);
    layer->convolution.cached_state =
        cache_plan_add_state(&in->model->cache, (options->taps - 1) * layer->convolution.weight->rows);
    layer->rule.cached_state = cache_plan_add_state(&in->model->cache, delta_state_floats(&layer->rule.layout));
    layer->rule.a_log = declare_split_vector(&own, "A_log", heads, INIT_LOG_RATE);
    layer->rule.dt_bias = declare_split_vector(&own, "dt_bias", heads, INIT_ONES);
    const norm_layer norm = norm_declare(&own, "norm", whole->value_width, (norm_options){.epsilon = options->epsilon});
    layer->norm = (gated_norm_layer){norm.weight, norm.epsilon, .first_gate = delta_qkv_width(&layer->rule.layout)};
    declare_linear(&own, &layer->output, SHARE_INPUTS, values, false, MODULES({"out_proj", width, 0}));
}
