/* Qwen2 is Llama with biases on the queries, keys and values. Qwen3 has a norm of each query and key head instead. In
 * both, the later layers may have a sliding window. */
#include "models/families/llama.h"

static const llama_defaults qwen2_defaults = {.vocabulary = 151936,
                                              .max_positions = 32768,
                                              .layers = 32,
                                              .width = 4096,
                                              .mlp_width = 22016,
                                              .heads = 32,
                                              .kv_heads = 32,
                                              .rope_theta = 1e4};

static void read_windows(config_reader *reader, const model_architecture *config, llama_shape *s) {
    const json_t *json = config->json;
    const bool slides = config_flag(reader, json, "use_sliding_window", false);
    const int64_t window = slides ? llama_read_window(reader, config, s, 4096) : 0;
    const double first_sliding = config_real(reader, json, "max_window_layers", 28);
    for (int64_t index = 0; index < config->layers; index++)
        s->layers[index].window = (double)index >= first_sliding ? window : 0;
    llama_read_layer_types(reader, config, s, window);
}

static void *qwen2_read(config_reader *reader, model_architecture *config) {
    llama_shape *s = llama_read_shape(reader, config, &qwen2_defaults);
    s->decoder.attention.qkv_bias = true;
    read_windows(reader, config, s);
    return s;
}

static void *qwen3_read(config_reader *reader, model_architecture *config) {
    llama_defaults defaults = qwen2_defaults;
    defaults.head_width = 128;
    llama_shape *s = llama_read_shape(reader, config, &defaults);
    llama_read_attention_bias(reader, config, s);
    llama_add_head_norms(s);
    read_windows(reader, config, s);
    return s;
}

const model_family qwen2_family = {"qwen2", "Qwen2ForCausalLM", "Qwen2ForSequenceClassification", qwen2_read,
                                   llama_build};
const model_family qwen3_family = {"qwen3", "Qwen3ForCausalLM", "Qwen3ForSequenceClassification", qwen3_read,
                                   llama_build};
