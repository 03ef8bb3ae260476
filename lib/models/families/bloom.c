/* BLOOM: ALiBi, a norm after the embedding, and each head's query, key and value side by side. */
#include "models/families/gpt.h"

/* A block of its own, since a tuned prompt comes between the embedding and this norm. */
static tensor *embedding_norm_forward(tape *t, const void *weights, tensor *x) {
    return op_norm(t, x, weights);
}

static void bloom_build(model *self, int64_t positions) {
    const model_architecture *config = self->architecture;
    const decoder_options *layer = config->shape;
    (void)positions;
    parameter *embedding = declare_embedding(self, "word_embeddings", -1);
    const scope in = scope_new(self, "transformer.");
    norm_layer *norm = NEW(norm_layer);
    *norm = norm_declare(&in, "word_embeddings_layernorm", config->width, layer->norm);
    PUSH(&self->blocks, (block){embedding_norm_forward, norm, .groups = {in.group}});
    for (int64_t index = 0; index < config->layers; index++)
        decoder_declare(self, "transformer.h", index, layer);
    gpt_declare_head(self, layer->norm, embedding);
}

static void *bloom_read(config_reader *reader, model_architecture *config) {
    const json_t *json = config->json;
    config->vocabulary = config_size(reader, json, "vocab_size", 250880);
    config->max_positions = MOST_POSITIONS; /* ALiBi has no limit */
    config->width = gpt_size(reader, json, "n_embed", "hidden_size", 64, MOST_WIDTH);
    config->layers = gpt_size(reader, json, "num_hidden_layers", "n_layer", 2, MOST_LAYERS);
    config->heads = gpt_size(reader, json, "num_attention_heads", "n_head", 8, MOST_HEADS);
    config->mlp_width = 4 * config->width;
    decoder_options *layer = NEW(decoder_options);
    *layer = gpt_read_decoder(reader, config, "transformer.word_embeddings.weight");
    layer->attention_norm = "input_layernorm";
    layer->attention.qkv = layer->attention.dropout_name = "self_attention.query_key_value";
    layer->attention.output = "self_attention.dense";
    layer->mlp_norm = "post_attention_layernorm";
    layer->mlp.up = "mlp.dense_h_to_4h";
    layer->mlp.down = "mlp.dense_4h_to_h";
    layer->attention.layout.alibi = layer->attention.layout.interleaved = true;
    layer->attention.dropout = config_rate(reader, json, "attention_dropout", 0);
    layer->attention.output_dropout = layer->mlp.output_dropout = config_rate(reader, json, "hidden_dropout", 0);
    if (config_flag(reader, json, "apply_residual_connection_post_layernorm", false))
        layer->placement = NORM_BEFORE_RESIDUAL;
    if (config_flag(reader, json, "slow_but_exact", false) && config_size(reader, json, "pretraining_tp", 1) > 1)
        config_refuse(reader, "slow_but_exact",
                      "leaves two biases out when pretraining_tp is above 1; set it to false");
    return layer;
}

const model_family bloom_family = {"bloom", "BloomForCausalLM", "BloomForSequenceClassification", bloom_read,
                                   bloom_build};
