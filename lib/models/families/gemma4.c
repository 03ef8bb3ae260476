/* Gemma 4. Its layers have a norm before and after each branch, perhaps experts beside the MLP, perhaps a third branch
 * for a per-layer input, and a stored factor on the result. The last layers may reuse earlier keys and values. */
#include "models/families/gemma4.h"

typedef struct {
    norm_layer attention_norm, attention_post_norm, mlp_norm, mlp_post_norm;
    attention_layer attention;
    mlp_layer mlp;
    bool has_experts;
    norm_layer dense_post_norm, router_norm, experts_norm, experts_post_norm;
    experts_layer experts;
    per_layer_branch per_layer;
    parameter *factor;
} gemma4_layer;

static tensor *add_experts(tape *t, const gemma4_layer *w, tensor *x, tensor *dense) {
    dense = op_norm(t, dense, &w->dense_post_norm);
    tensor *router_x = op_scale(t, consume(op_norm(t, x, &w->router_norm)), 1 / sqrtf((float)x->width));
    tensor *experts_x = op_norm(t, x, &w->experts_norm);
    tensor *routed = experts_apply_apart(t, &w->experts, consume(router_x), consume(experts_x), NULL);
    return op_norm_add(t, consume(routed), &w->experts_post_norm, consume(dense));
}

static tensor *layer_forward(tape *t, const void *weights, tensor *x) {
    const gemma4_layer *w = weights;
    tensor *branch = attention_apply(t, &w->attention, consume(op_norm(t, x, &w->attention_norm)), NULL);
    x = op_norm_add(t, consume(branch), &w->attention_post_norm, x);
    branch = mlp_apply(t, &w->mlp, consume(op_norm(t, x, &w->mlp_norm)), NULL);
    if (w->has_experts)
        branch = add_experts(t, w, x, consume(branch));
    x = op_norm_add(t, consume(branch), &w->mlp_post_norm, x);
    if (w->per_layer.inputs)
        x = per_layer_apply(t, &w->per_layer, x);
    return op_scale_by(t, consume(x), w->factor);
}

static void declare_experts(const scope *in, gemma4_layer *w, const gemma4_shape *s) {
    const int64_t width = in->model->architecture->width;
    w->has_experts = true;
    w->dense_post_norm = norm_declare(in, "post_feedforward_layernorm_1", width, s->norm);
    w->router_norm =
        (norm_layer){.weight = declare_vector(in, "router.scale", width, INIT_ONES), .epsilon = s->norm.epsilon};
    w->experts_norm = norm_declare(in, "pre_feedforward_layernorm_2", width, s->norm);
    experts_declare(in, &w->experts, &s->experts);
    w->experts_post_norm = norm_declare(in, "post_feedforward_layernorm_2", width, s->norm);
}

static void declare_layer(model *self, int64_t index, const attention_options *attention, carried_slot inputs) {
    const gemma4_shape *s = self->architecture->shape;
    const int64_t width = self->architecture->width;
    const scope in = scope_new(self, "model.layers.%" PRId64 ".", index);
    mlp_options mlp = s->mlp;
    mlp.hidden_width *= s->doubles_mlp && attention->reuses_kv ? 2 : 1;
    gemma4_layer *w = NEW(gemma4_layer);
    w->attention_norm = norm_declare(&in, "input_layernorm", width, s->norm);
    attention_declare(&in, &w->attention, attention);
    w->attention_post_norm = norm_declare(&in, "post_attention_layernorm", width, s->norm);
    w->mlp_norm = norm_declare(&in, "pre_feedforward_layernorm", width, s->norm);
    mlp_declare(&in, &w->mlp, &mlp);
    if (s->experts.count)
        declare_experts(&in, w, s);
    w->mlp_post_norm = norm_declare(&in, "post_feedforward_layernorm", width, s->norm);
    if (inputs)
        per_layer_declare(&in, &w->per_layer, inputs, index, &s->per_layer);
    w->factor = declare_vector(&in, "layer_scalar", 1, INIT_ONES);
    w->factor->role = ROLE_BUFFER;
    PUSH(&self->blocks, (block){layer_forward, w, .groups = {in.group}});
}

static void gemma4_build(model *self, int64_t positions) {
    const model_architecture *config = self->architecture;
    const gemma4_shape *s = config->shape;
    parameter *embedding = declare_scaled_embedding(self, "embed_tokens", s->padding_id, sqrtf((float)config->width));
    const carried_slot inputs = s->per_layer.width ? per_layer_declare_inputs(self, &s->per_layer) : 0;
    attention_options of_type[GEMMA4_LAYER_TYPES];
    for (gemma4_layer_type type = 0; type < GEMMA4_LAYER_TYPES; type++) {
        const gemma4_attention *each = &s->types[type];
        of_type[type] = each->attention;
        of_type[type].rope =
            rope_table(&each->rope, self->parameters.device, each->attention.layout.head_width, positions);
    }
    self->first_layer = self->blocks.count;
    for (int64_t index = 0; index < config->layers; index++) {
        attention_options *attention = &of_type[s->layers[index]];
        if (index == s->types[s->layers[index]].kv_source)
            attention->shared_kv = declare_carried(self, "shared keys and values (num_kv_shared_layers)");
        attention->reuses_kv = index >= s->first_reusing;
        declare_layer(self, index, attention, inputs);
    }
    const scope in = scope_new(self, "model.");
    declare_head(&in, norm_declare(&in, "norm", config->width, s->norm), embedding);
    declare_logits(self, s->logits);
}

const model_family gemma4_text_family = {"gemma4_text", "Gemma4ForCausalLM", NULL, gemma4_read, gemma4_build};
const model_family gemma4_unified_text_family = {"gemma4_unified_text", "Gemma4UnifiedForCausalLM", NULL,
                                                 gemma4_unified_read, gemma4_build};
