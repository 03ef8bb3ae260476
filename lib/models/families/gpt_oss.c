/* gpt-oss: attention with sinks and, in every other layer, a window; and in every layer experts with biases and a
 * clamped gate, whatever `hidden_act` says. */
#include "models/families/llama.h"

static void *gpt_oss_read(config_reader *reader, model_architecture *config) {
    static const llama_defaults defaults = {
        .vocabulary = 201088,
        .max_positions = 131072,
        .layers = 36,
        .width = 2880,
        .mlp_width = 2880,
        .heads = 64,
        .kv_heads = 8,
        .head_width = 64,
        .epsilon = 1e-5,
        .rope_theta = 1.5e5,
        .rope = {.parameters = "{\"rope_type\": \"yarn\", \"factor\": 32.0, \"beta_fast\": 32.0, \"beta_slow\": 1.0, "
                               "\"truncate\": false, \"original_max_position_embeddings\": 4096}"}};
    const json_t *json = config->json;
    llama_shape *s = llama_read_shape(reader, config, &defaults);
    attention_options *attention = &s->decoder.attention;
    attention->qkv_bias = attention->output_bias = config_flag(reader, json, "attention_bias", true);
    attention->sinks = "self_attn.sinks";
    llama_read_window_pattern(reader, config, s, 2, 128);
    s->decoder.experts = (experts_options){.router = "mlp.router",
                                           .experts = "mlp.experts",
                                           .count = 128,
                                           .top_k = 4,
                                           .hidden_width = config->mlp_width,
                                           .rescales = true,
                                           .kind = GATE_CLAMPED,
                                           .clamp = {(float)config_positive(reader, json, "swiglu_limit", 7),
                                                     (float)config_positive(reader, json, "swiglu_alpha", 1.702)},
                                           .bias = true,
                                           .transposed = true};
    llama_read_experts(reader, config, s, "num_local_experts", "num_experts");
    return s;
}

const model_family gpt_oss_family = {"gpt_oss", "GptOssForCausalLM", "GptOssForSequenceClassification", gpt_oss_read,
                                     llama_build};
