/* SmolLM3: Llama in which some layers, by default every fourth, have no RoPE. Those may have a sliding window. */
#include "models/families/llama.h"

/* Despite its name, `no_rope_layers` holds 1 for a layer that has RoPE. */
static void read_rope_layers(config_reader *reader, const model_architecture *config, llama_shape *s) {
    const json_t *listed = config_get(config->json, "no_rope_layers");
    const int64_t interval = listed ? 1 : config_size(reader, config->json, "no_rope_layer_interval", 4);
    for (int64_t index = 0; index < config->layers; index++) {
        const json_t *entry = json_array_get(listed, (size_t)index);
        const json_int_t has_rope = listed ? json_integer_value(entry) : (index + 1) % interval != 0;
        if (listed && (!json_is_integer(entry) || has_rope < 0 || has_rope > 1))
            config_refuse(reader, "no_rope_layers", "must list 0 or 1 for each of the %" PRId64 " layers",
                          config->layers);
        s->layers[index].skips_rope = !has_rope;
    }
}

static void *smollm3_read(config_reader *reader, model_architecture *config) {
    static const llama_defaults defaults = {.vocabulary = 128256,
                                            .max_positions = 32768,
                                            .layers = 36,
                                            .width = 2048,
                                            .mlp_width = 11008,
                                            .heads = 16,
                                            .kv_heads = 4,
                                            .rope_theta = 2e6,
                                            .tied = true,
                                            .has_padding_id = true,
                                            .padding_id = 128004};
    const json_t *json = config->json;
    llama_shape *s = llama_read_shape(reader, config, &defaults);
    llama_read_attention_bias(reader, config, s);
    s->decoder.mlp.bias = config_flag(reader, json, "mlp_bias", false);
    read_rope_layers(reader, config, s);
    /* Without the switch, transformers' attention back ends disagree about a sliding layer, so one is refused. */
    const bool slides = config_flag(reader, json, "use_sliding_window", false);
    const int64_t window = slides ? config_size(reader, json, "sliding_window", 0) : 0;
    for (int64_t index = 0; index < config->layers; index++)
        s->layers[index].window = s->layers[index].skips_rope ? window : 0;
    llama_read_layer_types(reader, config, s, window);
    return s;
}

const model_family smollm3_family = {"smollm3", "SmolLM3ForCausalLM", "SmolLM3ForSequenceClassification", smollm3_read,
                                     llama_build};
