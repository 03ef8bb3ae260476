/* OLMo 2 and 3: a norm after each branch and none before it, and one norm over all queries and one over all keys. In
 * OLMo 3 three layers in four slide, and have a RoPE of their own. */
#include "models/families/llama.h"

static const llama_defaults olmo2_defaults = {.vocabulary = 50304,
                                              .max_positions = 2048,
                                              .layers = 32,
                                              .width = 4096,
                                              .mlp_width = 11008,
                                              .heads = 32,
                                              .rope_theta = 1e4,
                                              .epsilon = 1e-5,
                                              .has_padding_id = true,
                                              .padding_id = 1};

static llama_shape *read_shape(config_reader *reader, model_architecture *config, const llama_defaults *defaults) {
    llama_shape *s = llama_read_shape(reader, config, defaults);
    decoder_options *layer = &s->decoder;
    llama_read_attention_bias(reader, config, s);
    layer->placement = NORM_AFTER_BRANCH;
    layer->attention_post_norm = "post_attention_layernorm";
    layer->mlp_post_norm = "post_feedforward_layernorm";
    llama_add_head_norms(s);
    layer->attention.norms_span_heads = true;
    return s;
}

static void *olmo2_read(config_reader *reader, model_architecture *config) {
    return read_shape(reader, config, &olmo2_defaults);
}

static void *olmo3_read(config_reader *reader, model_architecture *config) {
    llama_defaults defaults = olmo2_defaults;
    defaults.rope_theta = 5e5;
    defaults.rope = (rope_dialect){.sliding_theta = 5e5, .sliding_theta_key = "rope_theta"};
    llama_shape *s = read_shape(reader, config, &defaults);
    llama_read_window_pattern(reader, config, s, 4, 4096);
    return s;
}

const model_family olmo2_family = {"olmo2", "Olmo2ForCausalLM", "Olmo2ForSequenceClassification", olmo2_read,
                                   llama_build};
const model_family olmo3_family = {"olmo3", "Olmo3ForCausalLM", "Olmo3ForSequenceClassification", olmo3_read,
                                   llama_build};
