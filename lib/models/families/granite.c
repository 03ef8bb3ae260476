/* Granite: Llama with a multiplier of the first layer's input, of the attention's scores and of each branch, and a
 * divisor of the logits. GraniteMoe has a mixture of experts in every layer. Of Granite 4, whose type is
 * granitemoehybrid, the dense models are built: they have only attention, and one module for the MLP's gate and up. */
#include "base/text.h"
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

/* The defaults are Mamba in every layer, and experts. */
static void refuse_hybrid_parts(config_reader *reader, const model_architecture *config) {
    const json_t *json = config->json;
    if (config_get(json, "layers_block_type"))
        config_refuse(reader, "layers_block_type", "is another name for layer_types; use that one");
    for (int64_t index = 0; index < config->layers; index++)
        if (!config_get(json, "layer_types") || llama_layer_has_type(reader, config, index, "linear_attention"))
            config_refuse(reader, "layer_types", "must list attention for each layer: Mamba layers are not supported");
    if (config_count(reader, json, "num_local_experts", 8, INT64_MAX))
        config_refuse(reader, "num_local_experts", "must be 0: experts are not supported in this family");
}

static void *granitemoehybrid_read(config_reader *reader, model_architecture *config) {
    const json_t *json = config->json;
    llama_shape *s = read_shape(reader, config);
    refuse_hybrid_parts(reader, config);
    mlp_options *mlp = &s->decoder.mlp;
    mlp->hidden_width = config->mlp_width = config_bounded(reader, json, "shared_intermediate_size", 1024, MOST_WIDTH);
    mlp->gate = NULL;
    mlp->up = "shared_mlp.input_linear";
    mlp->down = "shared_mlp.output_linear";
    const bool has_rope = text_equal(config_text(reader, json, "position_embedding_type", NULL), "rope");
    for (int64_t index = 0; index < config->layers; index++)
        s->layers[index].skips_rope = !has_rope;
    return s;
}

const model_family granite_family = {"granite", "GraniteForCausalLM", NULL, granite_read, llama_build};
const model_family granitemoe_family = {"granitemoe", "GraniteMoeForCausalLM", NULL, granitemoe_read, llama_build};
const model_family granitemoehybrid_family = {"granitemoehybrid", "GraniteMoeHybridForCausalLM", NULL,
                                              granitemoehybrid_read, llama_build};
