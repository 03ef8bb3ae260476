#include "models/layers/per_layer_inputs.h"

static const char description[] = "per-layer inputs (hidden_size_per_layer_input)";

/* The table is the model's largest tensor. With a block of its own, ZeRO and offload fetch it for the lookup alone. */
typedef struct {
    parameter *table;
    int32_t padding_id;
    float scale;
    carried_slot rows;
} lookup_weights;

static tensor *lookup_forward(tape *t, const void *weights, tensor *x) {
    const lookup_weights *w = weights;
    blocks_carry(t, w->rows, embed_scaled(t, w->table, w->padding_id, w->scale));
    return x;
}

static carried_slot declare_lookup(model *self, const per_layer_options *options) {
    const scope in = scope_new(self, "%s", self->architecture->base_prefix);
    parameter *table = declare_token_table(&in, "embed_tokens_per_layer", options->vocabulary,
                                           self->architecture->layers * options->width, options->padding_id);
    lookup_weights *w = NEW(lookup_weights);
    *w = (lookup_weights){table, options->padding_id, sqrtf((float)options->width), declare_carried(self, description)};
    PUSH(&self->blocks, (block){lookup_forward, w, .groups = {in.group}, .only_looks_up = true});
    return w->rows;
}

typedef struct {
    linear_layer projection;
    norm_layer norm; /* of each layer's columns by themselves */
    carried_slot rows, inputs;
} mixing_weights;

static tensor *mixing_forward(tape *t, const void *weights, tensor *x) {
    const mixing_weights *w = weights;
    tensor *projected = op_scale(t, consume(op_linear(t, x, &w->projection, NULL)), 1 / sqrtf((float)x->width));
    tensor *sum = op_norm_add(t, consume(projected), &w->norm, consume(blocks_carried(t, w->rows)));
    blocks_carry(t, w->inputs, op_scale(t, consume(sum), (float)M_SQRT1_2));
    return x;
}

carried_slot per_layer_declare_inputs(model *self, const per_layer_options *options) {
    const model_architecture *config = self->architecture;
    mixing_weights *w = NEW(mixing_weights);
    w->rows = declare_lookup(self, options);
    w->inputs = declare_carried(self, description);
    const scope in = scope_new(self, "%s", config->base_prefix);
    declare_linear(&in, &w->projection, SHARE_NONE, config->width, false,
                   MODULES({"per_layer_model_projection", config->layers * options->width, 0}));
    w->norm = norm_declare(&in, "per_layer_projection_norm", options->width, options->norm);
    PUSH(&self->blocks, (block){mixing_forward, w, .groups = {in.group}});
    return w->inputs;
}

void per_layer_declare(const scope *in, per_layer_branch *branch, carried_slot inputs, int64_t layer,
                       const per_layer_options *options) {
    const int64_t width = in->model->architecture->width;
    *branch = (per_layer_branch){.inputs = inputs, .first_column = layer * options->width, .kind = options->kind};
    declare_linear(in, &branch->gate, SHARE_NONE, width, false, MODULES({"per_layer_input_gate", options->width, 0}));
    declare_linear(in, &branch->projection, SHARE_NONE, options->width, false,
                   MODULES({"per_layer_projection", width, 0}));
    branch->norm = norm_declare(in, "post_per_layer_input_norm", width, options->norm);
}

/* The branch is a gated MLP, in which the layer's vector takes the place of `up`. */
tensor *per_layer_apply(tape *t, const per_layer_branch *branch, tensor *x) {
    tensor *gate = op_linear(t, x, &branch->gate, NULL);
    const column_range own = {blocks_carried(t, branch->inputs), branch->first_column, gate->width};
    tensor *both = op_join_columns(t, (column_range){consume(gate), 0, own.count}, own);
    tensor *projected = op_linear(t, consume(op_gate(t, consume(both), branch->kind)), &branch->projection, NULL);
    return op_norm_add(t, consume(projected), &branch->norm, x);
}
