/* GPT-2: learned positions, and matrices that its files hold as [in, out]. */
#include "base/text.h"
#include "models/families/gpt.h"

typedef struct {
    decoder_options decoder;
    float embedding_dropout;
    bool scales_by_layer; /* the attention scores */
} gpt2_shape;

/* A block of its own, since a tuned prompt comes between the embedding and the positions. */
typedef struct {
    parameter *table;
    dropout_site dropout;
} position_weights;

static tensor *positions_forward(tape *t, const void *weights, tensor *x) {
    const position_weights *w = weights;
    x = op_add_rows(t, consume(x), w->table, 0, &t->rows->positions);
    return op_dropout(t, consume(x), w->dropout, NULL);
}

static void gpt2_build(model *self, int64_t positions) {
    const model_architecture *config = self->architecture;
    const gpt2_shape *s = config->shape;
    (void)positions;
    parameter *embedding = declare_embedding(self, "wte", -1);
    const scope in = scope_new(self, "transformer.");
    position_weights *w = NEW(position_weights);
    w->table = declare_table(&in, "wpe", config->max_positions);
    w->dropout = declare_dropout(&in, "drop", s->embedding_dropout);
    PUSH(&self->blocks, (block){positions_forward, w, .groups = {in.group}});
    for (int64_t index = 0; index < config->layers; index++) {
        decoder_options layer = s->decoder;
        if (s->scales_by_layer)
            layer.attention.layout.scale /= (float)index + 1;
        decoder_declare(self, "transformer.h", index, &layer);
    }
    gpt_declare_head(self, s->decoder.norm, embedding);
}

static decoder_options read_decoder(config_reader *reader, model_architecture *config) {
    const json_t *json = config->json;
    decoder_options layer = gpt_read_decoder(reader, config, "transformer.wte.weight");
    layer.attention_norm = "ln_1";
    layer.attention.qkv = layer.attention.dropout_name = "attn.c_attn";
    layer.attention.output = "attn.c_proj";
    layer.mlp_norm = "ln_2";
    layer.mlp.up = "mlp.c_fc";
    layer.mlp.down = "mlp.c_proj";
    layer.attention.transposed = layer.mlp.transposed = true;
    layer.attention.output_gain = layer.mlp.output_gain = 1 / sqrtf(2 * (float)config->layers);
    layer.attention.dropout = config_rate(reader, json, "attn_pdrop", 0.1);
    layer.attention.output_dropout = layer.mlp.output_dropout = config_rate(reader, json, "resid_pdrop", 0.1);
    if (!config_flag(reader, json, "scale_attn_weights", true))
        layer.attention.layout.scale = 1;
    layer.mlp.kind = mlp_read_kind(reader, json, "activation_function", "gelu_new", false);
    if (config_flag(reader, json, "add_cross_attention", false))
        config_refuse(reader, "add_cross_attention", "is not supported");
    return layer;
}

static void *gpt2_read(config_reader *reader, model_architecture *config) {
    const json_t *json = config->json;
    config->vocabulary = config_size(reader, json, "vocab_size", 50257);
    config->max_positions = gpt_size(reader, json, "max_position_embeddings", "n_positions", 1024, MOST_POSITIONS);
    config->width = gpt_size(reader, json, "hidden_size", "n_embd", 768, MOST_WIDTH);
    config->layers = gpt_size(reader, json, "num_hidden_layers", "n_layer", 12, MOST_LAYERS);
    config->heads = gpt_size(reader, json, "num_attention_heads", "n_head", 12, MOST_HEADS);
    config->mlp_width = config_bounded(reader, json, "n_inner", 4 * config->width, 4 * MOST_WIDTH);
    config->learns_positions = true;
    config->buffer_suffixes[0] = ".attn.bias";
    config->buffer_suffixes[1] = ".attn.masked_bias";
    gpt2_shape *s = NEW(gpt2_shape);
    s->decoder = read_decoder(reader, config);
    s->embedding_dropout = config_rate(reader, json, "embd_pdrop", 0.1);
    s->scales_by_layer = config_flag(reader, json, "scale_attn_by_inverse_layer_idx", false);
    return s;
}

const model_family gpt2_family = {"gpt2", "GPT2LMHeadModel", "GPT2ForSequenceClassification", gpt2_read, gpt2_build};
