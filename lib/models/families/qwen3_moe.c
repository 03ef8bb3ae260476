/* Qwen3 with a mixture of experts in some or all of its layers. A sliding window, if any, is in all of them. */
#include "models/families/llama.h"

static void choose_sparse_layers(config_reader *reader, const model_architecture *config, llama_shape *s) {
    const int64_t step = config_size(reader, config->json, "decoder_sparse_step", 1);
    for (int64_t index = 0; index < config->layers; index++)
        s->layers[index].has_experts = (index + 1) % step == 0;
    const json_t *dense = config_get(config->json, "mlp_only_layers"), *each;
    bool is_list = !dense || json_is_array(dense);
    size_t at;
    json_array_foreach (dense, at, each) {
        const int64_t index = json_integer_value(each);
        is_list &= json_is_integer(each);
        if (index >= 0 && index < config->layers)
            s->layers[index].has_experts = false;
    }
    if (!is_list)
        config_refuse(reader, "mlp_only_layers", "must be a list of the layers' numbers");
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
    s->decoder.attention.query_norm = "self_attn.q_norm";
    s->decoder.attention.key_norm = "self_attn.k_norm";
    s->decoder.attention.head_norm = s->decoder.norm;
    s->decoder.experts =
        (experts_options){.router = "mlp.gate",
                          .experts = "mlp.experts",
                          .count = 128,
                          .top_k = 8,
                          .hidden_width = config_bounded(reader, json, "moe_intermediate_size", 768, MOST_WIDTH),
                          .rescales = config_flag(reader, json, "norm_topk_prob", false),
                          .kind = s->decoder.mlp.kind};
    experts_read_counts(reader, config, "num_experts", "num_local_experts", "num_experts_per_tok", &s->decoder.experts);
    experts_read_balance(reader, config);
    choose_sparse_layers(reader, config, s);
    const bool slides =
        !config_is_null(json, "sliding_window") && config_flag(reader, json, "use_sliding_window", false);
    const int64_t window = slides ? config_size(reader, json, "sliding_window", 4096) : 0;
    for (int64_t index = 0; index < config->layers; index++)
        s->layers[index].window = window;
    return s;
}

const model_family qwen3_moe_family = {"qwen3_moe", "Qwen3MoeForCausalLM", "Qwen3MoeForSequenceClassification",
                                       qwen3_moe_read, llama_build};
