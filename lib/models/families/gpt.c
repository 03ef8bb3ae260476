#include "models/families/gpt.h"

#include "models/layers/declare.h"

/* Between the embedding and the first layer. A tuned prompt comes before it. */
typedef struct {
    parameter *positions; /* GPT-2's */
    dropout_site dropout;
    norm_layer norm; /* BLOOM's */
} entry_weights;

typedef struct {
    norm_layer attention_norm, mlp_norm;
    linear_layer qkv, output, up, down;
    attention_layout layout;
    dropout_site attention_dropout, output_dropout, mlp_dropout;
    bool residual_after_norm;
} layer_weights;

static tensor *entry_forward(tape *t, const void *weights, tensor *x) {
    const entry_weights *w = weights;
    if (!w->positions)
        return op_norm(t, x, &w->norm);
    x = op_add_rows(t, consume(x), w->positions, 0, &t->rows->positions);
    return op_dropout(t, consume(x), w->dropout, NULL);
}

static tensor *layer_forward(tape *t, const void *weights, tensor *x) {
    const layer_weights *w = weights;
    tensor *normed = op_norm(t, x, &w->attention_norm);
    x = w->residual_after_norm ? normed : x;
    tensor *qkv = op_linear(t, x == normed ? normed : consume(normed), &w->qkv, NULL);
    tensor *mixed = op_attention(t, qkv, &w->layout, w->attention_dropout);
    x = op_linear_dropout(t, mixed, &w->output, w->output_dropout, x);
    normed = op_norm(t, x, &w->mlp_norm);
    x = w->residual_after_norm ? normed : x;
    tensor *up = op_linear(t, x == normed ? normed : consume(normed), &w->up, NULL);
    return op_linear_dropout(t, consume(op_gate(t, consume(up), GATE_GELU)), &w->down, w->mlp_dropout, x);
}

/* The rest is the table from the files' tensors to these weights. */

static void declare_entry(model *self) {
    const model_architecture *config = self->architecture;
    const gpt_traits *traits = config->family->traits;
    const gpt_shape *s = config->shape;
    const scope in = scope_new(self, "transformer.");
    entry_weights *w = NEW(entry_weights);
    if (traits->is_bloom)
        w->norm = declare_norm(&in, "word_embeddings_layernorm", config->width, s->norm_epsilon, true);
    else
        w->positions = declare_table(&in, "wpe", config->max_positions);
    w->dropout = declare_dropout(&in, "drop", s->embedding_dropout);
    PUSH(&self->blocks, (block){entry_forward, w, .groups = {in.group}});
}

static void declare_layer(model *self, int64_t index) {
    const model_architecture *config = self->architecture;
    const gpt_traits *names = config->family->traits;
    const gpt_shape *s = config->shape;
    const scope in = scope_new(self, "transformer.h.%" PRId64 ".", index);
    const int64_t width = config->width, head_width = config->head_width;
    const float scale =
        (s->scales_by_width ? 1 / sqrtf((float)head_width) : 1) / (s->scales_by_layer ? (float)index + 1 : 1);
    const float residual_gain = names->is_bloom ? 1 : 1 / sqrtf(2 * (float)config->layers);
    layer_weights *w = NEW(layer_weights);
    w->layout = declare_heads(self, (attention_layout){config->heads, config->heads, head_width, 0, scale,
                                                       .alibi = names->is_bloom, .interleaved = names->is_bloom});
    w->qkv.transposed = w->output.transposed = w->up.transposed = w->down.transposed = !names->is_bloom;
    w->residual_after_norm = s->residual_after_norm;
    w->attention_dropout = declare_dropout(&in, names->qkv, s->attention_dropout);
    w->output_dropout = declare_dropout(&in, names->output, s->residual_dropout);
    w->mlp_dropout = declare_dropout(&in, names->down, s->residual_dropout);
    w->attention_norm = declare_norm(&in, names->attention_norm, width, s->norm_epsilon, true);
    declare_linear(&in, &w->qkv, w->layout.interleaved ? SHARE_OUTPUTS : SHARE_THIRDS, width, true,
                   MODULES({names->qkv, 3 * width, 0}));
    declare_linear(&in, &w->output, SHARE_INPUTS, width, true, MODULES({names->output, width, residual_gain}));
    w->mlp_norm = declare_norm(&in, names->mlp_norm, width, s->norm_epsilon, true);
    declare_linear(&in, &w->up, SHARE_OUTPUTS, width, true, MODULES({names->up, config->mlp_width, 0}));
    declare_linear(&in, &w->down, SHARE_INPUTS, config->mlp_width, true, MODULES({names->down, width, residual_gain}));
    PUSH(&self->blocks, (block){layer_forward, w, .groups = {in.group}});
}

void gpt_build(model *self, int64_t positions) {
    const gpt_traits *traits = self->architecture->family->traits;
    const gpt_shape *s = self->architecture->shape;
    (void)positions;
    parameter *embedding = declare_embedding(self, traits->embedding, -1);
    declare_entry(self);
    self->first_layer = self->blocks.count;
    for (int64_t index = 0; index < self->architecture->layers; index++)
        declare_layer(self, index);
    const scope in = scope_new(self, "transformer.");
    declare_head(&in, declare_norm(&in, "ln_f", self->architecture->width, s->norm_epsilon, true), embedding);
}
