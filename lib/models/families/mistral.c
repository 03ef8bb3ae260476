/* Mistral: Llama with a sliding window in every layer. */
#include "models/families/llama.h"

static void *mistral_read(config_reader *reader, model_architecture *config) {
    static const llama_defaults defaults = {.vocabulary = 32000,
                                            .max_positions = 131072,
                                            .layers = 32,
                                            .width = 4096,
                                            .mlp_width = 14336,
                                            .heads = 32,
                                            .kv_heads = 8,
                                            .rope_theta = 1e4};
    llama_shape *s = llama_read_shape(reader, config, &defaults);
    const int64_t window = llama_read_window(reader, config, s, 4096);
    llama_read_layer_types(reader, config, s, window);
    return s;
}

const model_family mistral_family = {"mistral", "MistralForCausalLM", "MistralForSequenceClassification", mistral_read,
                                     llama_build};
