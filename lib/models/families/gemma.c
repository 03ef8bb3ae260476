/* Gemma 2 and 3: offset norms before and after each branch, a GELU gate, a scaled embedding, and sliding layers between
 * the full ones. Gemma 2 caps its attention scores. Gemma 3 has norms of each query and key head instead, and another
 * RoPE in its sliding layers. */
#include "models/families/llama.h"

static const llama_defaults gemma2_defaults = {.vocabulary = 256000,
                                               .max_positions = 8192,
                                               .layers = 26,
                                               .width = 2304,
                                               .mlp_width = 9216,
                                               .heads = 8,
                                               .kv_heads = 4,
                                               .head_width = 256,
                                               .rope_theta = 1e4,
                                               .activation_key = "hidden_activation",
                                               .activation = "gelu_pytorch_tanh",
                                               .tied = true,
                                               .has_padding_id = true,
                                               .padding_id = 0};

static llama_shape *read_shape(config_reader *reader, model_architecture *config, const llama_defaults *defaults) {
    const json_t *json = config->json;
    llama_shape *s = llama_read_shape(reader, config, defaults);
    decoder_options *layer = &s->decoder;
    llama_read_attention_bias(reader, config, s);
    if (config_flag(reader, json, "use_bidirectional_attention", false))
        config_refuse(reader, "use_bidirectional_attention",
                      "must be false: attention in both directions is not supported");
    s->embedding_scale = sqrtf((float)config->width);
    layer->norm.kind = NORM_OFFSET;
    layer->placement = NORM_AROUND_BRANCH;
    layer->attention_post_norm = "post_attention_layernorm";
    layer->mlp_norm = "pre_feedforward_layernorm";
    layer->mlp_post_norm = "post_feedforward_layernorm";
    layer->attention.layout.scale = (float)(1 / sqrt(config_positive(reader, json, "query_pre_attn_scalar", 256)));
    return s;
}

static void *gemma2_read(config_reader *reader, model_architecture *config) {
    llama_shape *s = read_shape(reader, config, &gemma2_defaults);
    s->decoder.attention.layout.score_cap = config_cap(reader, config->json, "attn_logit_softcapping", 50);
    s->logits.cap = config_cap(reader, config->json, "final_logit_softcapping", 30);
    llama_read_window_pattern(reader, config, s, 2, 4096);
    return s;
}

/* Its config also has `attn_logit_softcapping`, which transformers never applies. */
static void *gemma3_read(config_reader *reader, model_architecture *config) {
    llama_defaults defaults = gemma2_defaults;
    defaults.vocabulary = 262208;
    defaults.max_positions = 131072;
    defaults.rope_theta = 1e6;
    defaults.rope = (rope_dialect){.sliding_theta = 1e4, .sliding_theta_key = "rope_local_base_freq"};
    llama_shape *s = read_shape(reader, config, &defaults);
    llama_add_head_norms(s);
    s->logits.cap = config_cap(reader, config->json, "final_logit_softcapping", 0);
    llama_read_window_pattern(reader, config, s, config_size(reader, config->json, "sliding_window_pattern", 6), 4096);
    return s;
}

const model_family gemma2_family = {"gemma2", "Gemma2ForCausalLM", "Gemma2ForSequenceClassification", gemma2_read,
                                    llama_build};
const model_family gemma3_text_family = {"gemma3_text", "Gemma3ForCausalLM", "Gemma3TextForSequenceClassification",
                                         gemma3_read, llama_build};
