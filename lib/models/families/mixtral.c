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
    llama_read_experts(reader, config, s, "num_local_experts", "num_experts");
    if (config_real(reader, json, "router_jitter_noise", 0) > 0)
        config_refuse(reader, "router_jitter_noise", "is not supported; set it to 0 to train without that noise");
    llama_read_window(reader, config, s, 0);
    return s;
}

const model_family mixtral_family = {"mixtral", "MixtralForCausalLM", "MixtralForSequenceClassification", mixtral_read,
                                     llama_build};
