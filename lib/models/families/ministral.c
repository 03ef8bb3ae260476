/* Ministral is Mistral with `layer_types`. Ministral 3 is Mistral with YaRN, whose queries grow with their position
 * once that is past the original context. */
#include "models/families/llama.h"

static void *ministral_read(config_reader *reader, model_architecture *config) {
    llama_shape *s = mistral_family.read(reader, config);
    json_object_set_new(config->json, "head_dim", json_integer(config->head_width)); /* its class does not derive it */
    return s;
}

static void read_query_scale(config_reader *reader, const json_t *json, rope_settings *rope) {
    static const char *const keys[] = {"llama_4_scaling_beta", "original_max_position_embeddings"};
    const json_t *parameters = config_get(json, "rope_parameters");
    for (size_t i = 0; i < COUNT(keys); i++)
        if (!config_get(parameters, keys[i]))
            config_refuse(reader, keys[i], "must be given in rope_parameters, since it scales the queries");
    rope->query_scale_beta = config_real(reader, parameters, keys[0], 0);
    rope->original_positions = (double)config_size(reader, parameters, keys[1], 1);
}

static void *ministral3_read(config_reader *reader, model_architecture *config) {
    static const char yarn[] = "{\"rope_type\": \"yarn\", \"rope_theta\": 1e6, \"factor\": 16.0, \"beta_fast\": 32.0,"
                               " \"beta_slow\": 1.0, \"mscale\": 1.0, \"mscale_all_dim\": 1.0,"
                               " \"original_max_position_embeddings\": 16384, \"llama_4_scaling_beta\": 0.1}";
    const json_t *json = config->json;
    const llama_defaults defaults = {.vocabulary = 131072,
                                     .max_positions = 262144,
                                     .layers = 34,
                                     .width = 4096,
                                     .mlp_width = 14336,
                                     .heads = 32,
                                     .kv_heads = 8,
                                     .head_width = config_is_null(json, "head_dim") ? 0 : 128,
                                     .rope_theta = 1e4,
                                     .rope = {.parameters = yarn},
                                     .epsilon = 1e-5,
                                     .has_padding_id = true,
                                     .padding_id = 11};
    llama_shape *s = llama_read_shape(reader, config, &defaults);
    read_query_scale(reader, json, &s->rope);
    llama_read_window(reader, config, s, 0);
    return s;
}

const model_family ministral_family = {"ministral", "MinistralForCausalLM", "MinistralForSequenceClassification",
                                       ministral_read, llama_build};
const model_family ministral3_family = {"ministral3", "Ministral3ForCausalLM", "Ministral3ForSequenceClassification",
                                        ministral3_read, llama_build};
