#include "models/families/llama.h"

#include "models/layers/declare.h"

typedef struct {
    norm_layer attention_norm, query_norm, key_norm, mlp_norm;
    linear_layer qkv, output, gate_up, down;
    attention_layout layout;
    dropout_site attention_dropout;
    const float *rope;
} layer_weights;

static tensor *layer_forward(tape *t, const void *weights, tensor *x) {
    const layer_weights *w = weights;
    tensor *qkv = op_linear(t, consume(op_norm(t, x, &w->attention_norm)), &w->qkv, NULL);
    if (w->query_norm.weight)
        qkv = op_head_norm(t, qkv, &w->layout, &w->query_norm, &w->key_norm);
    qkv = op_rope(t, consume(qkv), &w->layout, w->rope);
    x = op_linear(t, op_attention(t, qkv, &w->layout, w->attention_dropout), &w->output, x);
    tensor *gate_up = op_linear(t, consume(op_norm(t, x, &w->mlp_norm)), &w->gate_up, NULL);
    return op_linear(t, consume(op_gate(t, consume(gate_up), GATE_SWIGLU)), &w->down, x);
}

/* The rest is the table from the files' tensors to these weights. */

static void declare_layer(model *self, int64_t index, const float *rope) {
    const llama_shape *s = self->architecture->shape;
    const model_architecture *config = self->architecture;
    const scope in = scope_new(self, "model.layers.%" PRId64 ".", index);
    const int64_t width = config->width, heads = config->heads;
    const int64_t queries = heads * config->head_width, keys = config->kv_heads * config->head_width;
    layer_weights *w = NEW(layer_weights);
    w->layout = declare_heads(self, (attention_layout){heads, config->kv_heads, config->head_width, s->windows[index],
                                                       .scale = 1 / sqrtf((float)config->head_width)});
    w->rope = rope;
    w->attention_dropout = declare_dropout(&in, "self_attn", s->attention_dropout);
    w->attention_norm = declare_norm(&in, "input_layernorm", width, s->norm_epsilon, false);
    declare_linear(
        &in, &w->qkv, SHARE_OUTPUTS, width, s->qkv_bias,
        MODULES({"self_attn.q_proj", queries, 0}, {"self_attn.k_proj", keys, 0}, {"self_attn.v_proj", keys, 0}));
    if (s->head_norms) {
        w->query_norm = declare_norm(&in, "self_attn.q_norm", config->head_width, s->norm_epsilon, false);
        w->key_norm = declare_norm(&in, "self_attn.k_norm", config->head_width, s->norm_epsilon, false);
    }
    declare_linear(&in, &w->output, SHARE_INPUTS, queries, s->output_bias, MODULES({"self_attn.o_proj", width, 0}));
    w->mlp_norm = declare_norm(&in, "post_attention_layernorm", width, s->norm_epsilon, false);
    declare_linear(&in, &w->gate_up, SHARE_OUTPUTS, width, s->mlp_bias,
                   MODULES({"mlp.gate_proj", config->mlp_width, 0}, {"mlp.up_proj", config->mlp_width, 0}));
    declare_linear(&in, &w->down, SHARE_INPUTS, config->mlp_width, s->mlp_bias, MODULES({"mlp.down_proj", width, 0}));
    PUSH(&self->blocks, (block){layer_forward, w, .groups = {in.group}});
}

void llama_build(model *self, int64_t positions) {
    const llama_shape *s = self->architecture->shape;
    parameter *embedding = declare_embedding(self, "embed_tokens", s->padding_id);
    const float *rope = rope_table(&s->rope, self->parameters.device, self->architecture->head_width, positions);
    self->first_layer = self->blocks.count;
    for (int64_t index = 0; index < self->architecture->layers; index++)
        declare_layer(self, index, rope);
    const scope in = scope_new(self, "model.");
    declare_head(&in, declare_norm(&in, "norm", self->architecture->width, s->norm_epsilon, false), embedding);
}
