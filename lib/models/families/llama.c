#include "models/families/llama.h"

void llama_build(model *self, int64_t positions) {
    const model_architecture *config = self->architecture;
    const llama_shape *s = config->shape;
    parameter *embedding = declare_scaled_embedding(self, "embed_tokens", s->padding_id, s->embedding_scale);
    if (s->input_scale != 1)
        declare_input_scale(self, s->input_scale);
    device *on = self->parameters.device;
    const rope_tables full = rope_table(&s->rope, on, config->head_width, positions);
    const rope_tables sliding =
        s->sliding_rope.theta != 0 ? rope_table(&s->sliding_rope, on, config->head_width, positions) : full;
    for (int64_t index = 0; index < config->layers; index++) {
        decoder_options layer = s->decoder;
        layer.mixer = s->layers[index].mixer;
        layer.has_experts = s->layers[index].has_experts;
        layer.attention.layout.window = s->layers[index].window;
        if (!s->layers[index].skips_rope)
            layer.attention.rope = s->layers[index].window ? sliding : full;
        decoder_declare(self, "model.layers", index, &layer);
    }
    const scope in = scope_new(self, "model.");
    declare_head(&in, norm_declare(&in, s->final_norm, config->width, s->decoder.norm), embedding);
    declare_logits(self, s->logits);
}

static void *llama_read(config_reader *reader, model_architecture *config) {
    static const llama_defaults defaults = {.vocabulary = 32000,
                                            .max_positions = 2048,
                                            .layers = 32,
                                            .width = 4096,
                                            .mlp_width = 11008,
                                            .heads = 32,
                                            .rope_theta = 1e4};
    llama_shape *s = llama_read_shape(reader, config, &defaults);
    llama_read_attention_bias(reader, config, s);
    s->decoder.mlp.bias = config_flag(reader, config->json, "mlp_bias", false);
    return s;
}

const model_family llama_family = {"llama", "LlamaForCausalLM", "LlamaForSequenceClassification", llama_read,
                                   llama_build};
