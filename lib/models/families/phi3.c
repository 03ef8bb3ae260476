/* Phi-3 and Phi-4: Mistral with one module for the queries, keys and values, and one for the gate and up projections.
 * RoPE may turn only the start of a head, and may be longrope. transformers never applies `embd_pdrop`. */
#include "models/families/llama.h"

/* The key beside the RoPE parameters overrides the one among them, and it does so even with its default. */
static void settle_original_positions(config_reader *reader, json_t *json) {
    static const char key[] = "original_max_position_embeddings";
    const int64_t usual = 4096;
    if (config_get(json, key))
        return;
    if (config_size(reader, config_get(json, "rope_parameters"), key, usual) != usual ||
        config_size(reader, config_get(json, "rope_scaling"), key, usual) != usual)
        config_refuse(reader, key, "must also stand beside the RoPE parameters, or transformers takes it to be 4096");
    json_object_set_new(json, key, json_integer(usual));
}

static void *phi3_read(config_reader *reader, model_architecture *config) {
    static const llama_defaults defaults = {.vocabulary = 32064,
                                            .max_positions = 4096,
                                            .layers = 32,
                                            .width = 3072,
                                            .mlp_width = 8192,
                                            .heads = 32,
                                            .rope_theta = 1e4,
                                            .rope = {.partial_factor = 1, .is_phi = true},
                                            .epsilon = 1e-5,
                                            .has_padding_id = true,
                                            .padding_id = 32000};
    json_t *json = config->json;
    settle_original_positions(reader, json);
    llama_shape *s = llama_read_shape(reader, config, &defaults);
    s->decoder.attention.qkv = "self_attn.qkv_proj";
    s->decoder.mlp.gate = NULL;
    s->decoder.mlp.up = "mlp.gate_up_proj";
    s->decoder.attention.output_dropout = s->decoder.mlp.output_dropout = config_rate(reader, json, "resid_pdrop", 0);
    llama_read_window(reader, config, s, 0);
    if (s->rope.kind == ROPE_LONG)
        config->short_positions = (int64_t)s->rope.original_positions;
    json_object_del(json, "auto_map"); /* it names Python files that an export does not have */
    return s;
}

const model_family phi3_family = {"phi3", "Phi3ForCausalLM", "Phi3ForSequenceClassification", phi3_read, llama_build};
