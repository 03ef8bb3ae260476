/* Mixtral is Mistral with a mixture of experts in every layer. */
#include "models/families/llama.h"

static void *mixtral_read(config_reader *reader, model_architecture *config) {
    static const llama_defaults defaults = {.vocabulary = 32000,
                                            .max_positions = 131072,
                                            .layers = 32,
                                            .width = 4096,
                                            .mlp_width = 14336,
                                            .heads = 32,
                                            .kv_heads = 8,
                                            .rope_theta = 1e6,
                                            .epsilon = 1e-5};
    const json_t *json = config->json;
    llama_shape *s = llama_read_shape(reader, config, &defaults);
    s->decoder.experts = (experts_options){.router = "mlp.gate",
                                           .experts = "mlp.experts",
                                           .count = 8,
                                           .top_k = 2,
                                           .hidden_width = config->mlp_width,
                                           .rescales = true,
                                           .kind = s->decoder.mlp.kind};
    experts_read_counts(reader, config, "num_local_experts", "num_experts", "num_experts_per_tok", &s->decoder.experts);
    experts_read_balance(reader, config);
    if (config_real(reader, json, "router_jitter_noise", 0) > 0)
        config_refuse(reader, "router_jitter_noise", "is not supported; set it to 0 to train without that noise");
    const int64_t window = config_get(json, "sliding_window") ? config_size(reader, json, "sliding_window", 1) : 0;
    for (int64_t index = 0; index < config->layers; index++) {
        s->layers[index].window = window;
        s->layers[index].has_experts = true;
    }
    return s;
}

const model_family mixtral_family = {"mixtral", "MixtralForCausalLM", "MixtralForSequenceClassification", mixtral_read,
                                     llama_build};
