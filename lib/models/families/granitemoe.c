/* Granite with a mixture of experts in every layer. transformers has no classifier for it. */
#include "models/families/granite.h"

static void *granitemoe_read(config_reader *reader, model_architecture *config) {
    llama_shape *s = granite_read_shape(reader, config);
    s->decoder.experts = (experts_options){.router = "block_sparse_moe.router",
                                           .experts = "block_sparse_moe.experts",
                                           .count = 8,
                                           .top_k = 2,
                                           .hidden_width = config->mlp_width,
                                           .rescales = true,
                                           .kind = s->decoder.mlp.kind};
    experts_read_counts(reader, config, "num_local_experts", NULL, "num_experts_per_tok", &s->decoder.experts);
    experts_read_balance(reader, config);
    for (int64_t index = 0; index < config->layers; index++)
        s->layers[index].has_experts = true;
    return s;
}

const model_family granitemoe_family = {"granitemoe", "GraniteMoeForCausalLM", NULL, granitemoe_read, llama_build};
