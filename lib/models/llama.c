#include "models/llama.h"

#include "base/text.h"
#include "nn/ops.h"

typedef struct {
    parameter *table;
    int32_t padding_id;
} embedding_weights;

typedef struct {
    norm_layer attention_norm, query_norm, key_norm, mlp_norm;
    linear_layer qkv, output, gate_up, down;
    attention_layout layout;
    const float *rope;
} layer_weights;

typedef struct {
    norm_layer norm;
    parameter *weight;
} head_weights;

static tensor *embedding_forward(tape *t, const void *weights, tensor *x, const ragged_batch *rows) {
    const embedding_weights *w = weights;
    (void)x;
    return op_embed(t, w->table, w->padding_id, rows);
}

static tensor *layer_forward(tape *t, const void *weights, tensor *x, const ragged_batch *rows) {
    const layer_weights *w = weights;
    tensor *qkv = op_linear(t, op_rmsnorm(t, x, &w->attention_norm), &w->qkv, NULL);
    if (w->query_norm.weight)
        qkv = op_head_norm(t, qkv, &w->layout, &w->query_norm, &w->key_norm);
    op_rope(t, qkv, &w->layout, w->rope, rows);
    x = op_linear(t, op_attention(t, qkv, &w->layout, rows), &w->output, x);
    tensor *gate_up = op_linear(t, op_rmsnorm(t, x, &w->mlp_norm), &w->gate_up, NULL);
    return op_linear(t, op_swiglu(t, gate_up), &w->down, x);
}

static tensor *head_forward(tape *t, const void *weights, tensor *x, const ragged_batch *rows) {
    const head_weights *w = weights;
    op_head(t, op_rmsnorm(t, x, &w->norm), w->weight, rows);
    return NULL;
}

/* The rest is the table from the files' tensors to these weights. */

typedef struct {
    parameter_store *store;
    parameter_group *group;
    const llama_shape *shape;
    const char *prefix;
} scope;

typedef struct {
    const char *name;
    int64_t rows;
} module;

static norm_layer declare_norm(const scope *in, const char *name, int64_t width) {
    norm_layer layer = {parameters_add(in->group, 0), in->shape->norm_epsilon};
    parameters_add_view(in->store, layer.weight, width, INIT_ONES, "%s%s.weight", in->prefix, name);
    return layer;
}

/* The modules, which end with a zeroed one, are stacked into one matmul. */
static linear_layer declare_linear(const scope *in, int64_t columns, bool bias, const module *modules) {
    linear_layer layer = {parameters_add(in->group, columns), NULL};
    layer.bias = bias ? parameters_add(in->group, 0) : NULL;
    for (; modules->name; modules++) {
        parameters_add_view(in->store, layer.weight, modules->rows, INIT_NORMAL, "%s%s.weight", in->prefix,
                            modules->name);
        if (bias)
            parameters_add_view(in->store, layer.bias, modules->rows, INIT_ZEROS, "%s%s.bias", in->prefix,
                                modules->name);
    }
    return layer;
}

#define MODULES(...) ((const module[]){__VA_ARGS__, {0}})

static block declare_layer(parameter_store *store, const llama_shape *s, int64_t index, const float *rope) {
    char *prefix = text_format("model.layers.%" PRId64 ".", index);
    const scope in = {store, parameters_add_group(store), s, prefix};
    const int64_t queries = s->heads * s->head_width, keys = s->kv_heads * s->head_width;
    layer_weights *w = NEW(layer_weights);
    w->layout = (attention_layout){s->heads, s->kv_heads, s->head_width, s->windows[index]};
    w->rope = rope;
    w->attention_norm = declare_norm(&in, "input_layernorm", s->width);
    w->qkv =
        declare_linear(&in, s->width, s->qkv_bias,
                       MODULES({"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}));
    if (s->head_norms) {
        w->query_norm = declare_norm(&in, "self_attn.q_norm", s->head_width);
        w->key_norm = declare_norm(&in, "self_attn.k_norm", s->head_width);
    }
    w->output = declare_linear(&in, queries, s->output_bias, MODULES({"self_attn.o_proj", s->width}));
    w->mlp_norm = declare_norm(&in, "post_attention_layernorm", s->width);
    w->gate_up = declare_linear(&in, s->width, s->mlp_bias,
                                MODULES({"mlp.gate_proj", s->mlp_width}, {"mlp.up_proj", s->mlp_width}));
    w->down = declare_linear(&in, s->mlp_width, s->mlp_bias, MODULES({"mlp.down_proj", s->width}));
    free(prefix);
    return (block){layer_forward, w, .groups = {in.group}};
}

void llama_build(model *self, int64_t positions) {
    const llama_shape *s = self->config->shape;
    const int64_t vocabulary = self->config->vocabulary;
    parameter_store *store = &self->parameters;

    embedding_weights *embedding = NEW(embedding_weights);
    *embedding = (embedding_weights){parameters_add(parameters_add_group(store), s->width), s->padding_id};
    parameters_add_view(store, embedding->table, vocabulary, INIT_NORMAL, "model.embed_tokens.weight")->zeroed_row =
        s->padding_id;
    PUSH(&self->blocks, (block){embedding_forward, embedding, .groups = {embedding->table->group}});

    const float *rope = rope_table(&s->rope, store->device, s->head_width, positions);
    for (int64_t index = 0; index < s->layers; index++)
        PUSH(&self->blocks, declare_layer(store, s, index, rope));

    const scope in = {store, parameters_add_group(store), s, ""};
    head_weights *head = NEW(head_weights);
    head->norm = declare_norm(&in, "model.norm", s->width);
    head->weight =
        s->tied ? embedding->table : declare_linear(&in, s->width, false, MODULES({"lm_head", vocabulary})).weight;
    PUSH(&self->blocks, (block){head_forward, head, .groups = {in.group, s->tied ? embedding->table->group : NULL}});
}
