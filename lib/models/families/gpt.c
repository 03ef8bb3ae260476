#include "models/families/gpt.h"

int64_t gpt_size(config_reader *reader, const json_t *json, const char *preferred, const char *other, int64_t fallback,
                 int64_t most) {
    return config_bounded(reader, json, config_get(json, preferred) ? preferred : other, fallback, most);
}

decoder_options gpt_read_decoder(config_reader *reader, model_architecture *config, const char *embedding_tensor) {
    if (config->width % config->heads)
        config_refuse(reader, "n_head", "%" PRId64 " does not divide the width of %" PRId64, config->heads,
                      config->width);
    config->kv_heads = config->heads;
    config->head_width = config->width / config->heads;
    config->base_prefix = "transformer.";
    config->tied_source = config_flag(reader, config->json, "tie_word_embeddings", true) ? embedding_tensor : NULL;
    return (decoder_options){
        .norm = {NORM_LAYER, (float)config_real(reader, config->json, "layer_norm_epsilon", 1e-5)},
        .attention = {.layout = {.heads = config->heads,
                                 .kv_heads = config->heads,
                                 .head_width = config->head_width,
                                 .scale = 1 / sqrtf((float)config->head_width)},
                      .qkv_bias = true,
                      .output_bias = true},
        .mlp = {.kind = GATE_GELU, .hidden_width = config->mlp_width, .bias = true},
    };
}

void gpt_declare_head(model *self, norm_options norm, parameter *embedding) {
    const scope in = scope_new(self, "transformer.");
    declare_head(&in, norm_declare(&in, "ln_f", self->architecture->width, norm), embedding);
}
