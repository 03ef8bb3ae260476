/* Granite: Llama with a multiplier of the first layer's input, of the attention's scores and of each branch, and a
 * divisor of the logits. GraniteMoe has a mixture of experts in every layer. */
#include "models/families/llama.h"

static llama_shape *read_shape(config_reader *reader, model_architecture *config) {
    static const llama_defaults defaults = {.vocabulary = 32000,
                                            .max_positions = 2048,
                                            .layers = 32,
                                            .width = 4096,
                                            .mlp_width = 11008,
                                            .heads = 32,
                                            .rope_theta = 1e4};
    const json_t *json = config->json;
    llama_shape *s = llama_read_shape(reader, config, &defaults);
    llama_read_attention_bias(reader, config, s);
    s->input_scale = (float)config_real(reader, json, "embedding_multiplier", 1);
    s->decoder.attention.layout.scale = (float)config_positive(reader, json, "attention_multiplier", 1);
    s->decoder.branch_scale = (float)config_real(reader, json, "residual_multiplier", 1);
    if (s->decoder.branch_scale != 1)
        s->decoder.placement = NORM_BEFORE_SCALED_BRANCH;
    s->logits.divisor = (float)config_positive(reader, json, "logits_scaling", 1);
    return s;
}

static void *granite_read(config_reader *reader, model_architecture *config) {
    llama_shape *s = read_shape(reader, config);
    s->decoder.mlp.bias = config_flag(reader, config->json, "mlp_bias", false);
    return s;
}

static void *granitemoe_read(config_reader *reader, model_architecture *config) {
    llama_shape *s = read_shape(reader, config);
    s->decoder.experts = (experts_options){.router = "block_sparse_moe.router",
                                           .experts = "block_sparse_moe.experts",
                                           .count = 8,
                                           .top_k = 2,
                                           .hidden_width = config->mlp_width,
                                           .rescales = true,
                                           .kind = s->decoder.mlp.kind};
    llama_read_experts(reader, config, s, "num_local_experts", NULL);
    return s;
}

const model_family granite_family = {"granite", "GraniteForCausalLM", NULL, granite_read, llama_build};
const model_family granitemoe_family = {"granitemoe", "GraniteMoeForCausalLM", NULL, granitemoe_read, llama_build};
