/* Qwen3 with a mixture of experts in some or all of its layers. A sliding window, if any, is in all of them. */
#include "models/families/llama.h"

static void choose_sparse_layers(config_reader *reader, const model_architecture *config, llama_shape *s) {
    const int64_t step = config_size(reader, config->json, "decoder_sparse_step", 1);
    for (int64_t index = 0; index < config->layers; index++)
        s->layers[index].has_experts =
            !config_lists_layer(reader, config->json, "mlp_only_layers", index) && (index + 1) % step == 0;
}

static void *qwen3_moe_read(config_reader *reader, model_architecture *config) {
    static const llama_defaults defaults = {.vocabulary = 151936,
                                            .max_positions = 32768,
                                            .layers = 24,
                                            .width = 2048,
                                            .mlp_width = 6144,
                                            .heads = 32,
                                            .kv_heads = 4,
                                            .rope_theta = 1e4};
    const json_t *json = config->json;
    llama_shape *s = llama_read_shape(reader, config, &defaults);
    llama_read_attention_bias(reader, config, s);
    llama_add_head_norms(s);
    s->decoder.experts =
        (experts_options){.router = "mlp.gate",
                          .experts = "mlp.experts",
                          .count = 128,
                          .top_k = 8,
                          .hidden_width = config_bounded(reader, json, "moe_intermediate_size", 768, MOST_WIDTH),
                          .rescales = config_flag(reader, json, "norm_topk_prob", false),
                          .kind = s->decoder.mlp.kind};
    llama_read_experts(reader, config, s, "num_experts", "num_local_experts");
    choose_sparse_layers(reader, config, s);
    if (config_flag(reader, json, "use_sliding_window", false))
        llama_read_window(reader, config, s, 4096);
    return s;
}

const model_family qwen3_moe_family = {"qwen3_moe", "Qwen3MoeForCausalLM", "Qwen3MoeForSequenceClassification",
                                       qwen3_moe_read, llama_build};
