#include "models/layers/experts.h"

#include "formats/published/expert_files.h"
#include "nn/ops/chunks.h"

/* Each step's summary has a count for every expert of every layer. */
enum { MOST_EXPERTS = 4096, MOST_EXPERTS_IN_ALL = 1 << 17 };

void experts_read_counts(config_reader *reader, const model_architecture *config, const char *key,
                         const char *other_key, const char *top_k_key, experts_options *options) {
    const json_t *json = config->json;
    if (other_key && config_get(json, other_key)) {
        if (config_get(json, key) && !json_equal(config_get(json, key), config_get(json, other_key)))
            config_refuse(reader, other_key, "differs from %s, which means the same", key);
        key = other_key;
    }
    options->count = config_bounded(reader, json, key, options->count, MOST_EXPERTS);
    options->top_k = config_size(reader, json, top_k_key, options->top_k);
    if (options->top_k > options->count)
        config_refuse(reader, top_k_key, "is %" PRId64 ", but a layer has only %" PRId64 " experts", options->top_k,
                      options->count);
    if (options->count * config->layers > MOST_EXPERTS_IN_ALL)
        config_refuse(reader, key, "times the layers is over the limit of %d", MOST_EXPERTS_IN_ALL);
}

static void declare_router(const scope *in, experts_layer *layer, const experts_options *options) {
    model *self = in->model;
    declare_linear(in, &layer->router, SHARE_NONE, self->architecture->width, options->bias,
                   MODULES({options->router, options->count, 0}));
    linear_module *declared = &self->modules.items[self->modules.count - 1];
    declared->is_router = true;
    declared->is_parameter = !options->router_is_linear;
    if (options->bias)
        self->parameters.views.items[self->parameters.views.count - 1].init = INIT_NORMAL;
    layer->rule = (routing_rule){options->top_k, .rescales = options->rescales};
    if (options->scales)
        layer->rule.scales = declare_vector(in, options->scales, options->count, INIT_ONES);
}

/* One tensor with a slab for each expert. `columns` is 0 for a bias. */
static parameter *declare_slabs(const scope *in, const experts_options *options, const char *name, int64_t rows,
                                int64_t columns, parameter_split split) {
    parameter_store *store = &in->model->parameters;
    parameter *made = parameters_add_split(store, in->group, columns, split);
    tensor_view *view = parameters_add_view(store, made, options->count * rows, columns ? INIT_NORMAL : INIT_ZEROS,
                                            "%s%s.%s", in->prefix, options->experts, name);
    view->slabs = options->count;
    view->inputs_first = columns && options->transposed;
    return made;
}

static void declare_mlps(const scope *in, expert_mlps *mlps, const experts_options *options) {
    const int64_t width = in->model->architecture->width, hidden = options->hidden_width;
    const parameter_split columns = {SPLIT_COLUMNS, 1}, slabs = {SPLIT_ROWS, options->count},
                          halves = {SPLIT_ROWS, 2 * options->count};
    *mlps = (expert_mlps){.gate = options->kind, .clamp = options->clamp};
    mlps->gate_up.transposed = mlps->down.transposed = options->transposed;
    if (options->transposed) {
        mlps->gate_up.weight = declare_slabs(in, options, EXPERTS_GATE_UP, width, 2 * hidden, columns);
        mlps->down.weight = declare_slabs(in, options, EXPERTS_DOWN, hidden, width, slabs);
    } else {
        mlps->gate_up.weight = declare_slabs(in, options, EXPERTS_GATE_UP, 2 * hidden, width, halves);
        mlps->down.weight = declare_slabs(in, options, EXPERTS_DOWN, width, hidden, columns);
    }
    if (!options->bias)
        return;
    mlps->gate_up.bias =
        declare_slabs(in, options, EXPERTS_GATE_UP "_bias", 2 * hidden, 0, options->transposed ? slabs : halves);
    mlps->down.bias = declare_slabs(in, options, EXPERTS_DOWN "_bias", width, 0, (parameter_split){0});
}

void experts_declare(const scope *in, experts_layer *layer, const experts_options *options) {
    model *self = in->model;
    CHECK(gate_inputs(options->kind) == 2);
    declare_router(in, layer, options);
    declare_mlps(in, &layer->mlps, options);
    layer->balance = balance_declare(&self->balance, &self->sums, options->count, (float)self->tuning.router_balance);
    PUSH(&self->experts, (experts_module){.name = text_format("%s%s", in->prefix, options->experts),
                                          .mlps = &layer->mlps,
                                          .count = options->count,
                                          .top_k = options->top_k,
                                          .hidden_width = options->hidden_width,
                                          .block = self->blocks.count,
                                          .load = layer->balance.load});
    if (!options->shared.hidden_width)
        return;
    mlp_declare(in, &layer->shared, &options->shared);
    declare_linear(in, &layer->shared_gate, SHARE_NONE, self->architecture->width, false,
                   MODULES({options->shared_gate, 1, 0}));
}

/* A chunk sorts its own tokens by expert. The balancing loss needs whole records, and so the choices of the pass. */
static tensor *route_chunk(tape *t, const void *weights, tensor *x, tensor *logits, tensor *residual) {
    const experts_layer *layer = weights;
    const routing chosen = op_route(t, logits, &layer->rule);
    return op_experts(t, x, &chosen, &layer->mlps, residual);
}

/* x has several readers here, so a promise of a last one is kept for the experts. */
tensor *experts_apply_apart(tape *t, const experts_layer *layer, tensor *router_x, tensor *x, tensor *residual) {
    const char *promise = x->consumed_at;
    x->consumed_at = NULL;
    tensor *logits = op_linear(t, router_x, &layer->router, NULL);
    const routing chosen = op_route(t, logits, &layer->rule);
    op_balance(t, tape_takes_chunks(t) ? logits : consume(logits), &chosen, &layer->balance);
    tensor *gates = layer->shared_gate.weight ? op_linear(t, x, &layer->shared_gate, NULL) : NULL;
    tensor *shared = gates ? mlp_apply(t, &layer->shared, x, NULL) : NULL;
    const rowwise_part part = {route_chunk, layer, .producer = &layer->mlps};
    tensor_consume(x, promise);
    tensor *routed = tape_takes_chunks(t) ? op_in_chunks(t, part, x, consume(logits), residual)
                                          : op_experts(t, x, &chosen, &layer->mlps, residual);
    return shared ? op_gate_rows(t, consume(shared), consume(gates), consume(routed)) : routed;
}

tensor *experts_apply(tape *t, const experts_layer *layer, tensor *x, tensor *residual) {
    return experts_apply_apart(t, layer, x, x, residual);
}
