#include "base/text.h"
#include "models/families/gpt.h"

/* A size with two spellings, of which the first wins. */
static int64_t either_size(config_reader *reader, const json_t *json, const char *first, const char *second,
                           int64_t fallback, int64_t most) {
    return config_bounded(reader, json, config_get(json, first) ? first : second, fallback, most);
}

static gpt_shape *read_common(config_reader *reader, model_architecture *config, const char *heads_key,
                              const char *tied_source) {
    gpt_shape *s = NEW(gpt_shape);
    if (config->width % config->heads)
        config_refuse(reader, heads_key, "%" PRId64 " does not divide the width of %" PRId64, config->heads,
                      config->width);
    s->norm_epsilon = (float)config_real(reader, config->json, "layer_norm_epsilon", 1e-5);
    config->kv_heads = config->heads;
    config->head_width = config->width / config->heads;
    config->base_prefix = "transformer.";
    config->tied_source = config_flag(reader, config->json, "tie_word_embeddings", true) ? tied_source : NULL;
    return s;
}

static void *gpt2_read(config_reader *reader, model_architecture *config) {
    const json_t *json = config->json;
    config->vocabulary = config_size(reader, json, "vocab_size", 50257);
    config->max_positions = either_size(reader, json, "max_position_embeddings", "n_positions", 1024, MOST_POSITIONS);
    config->width = either_size(reader, json, "hidden_size", "n_embd", 768, MOST_WIDTH);
    config->layers = either_size(reader, json, "num_hidden_layers", "n_layer", 12, MOST_LAYERS);
    config->heads = either_size(reader, json, "num_attention_heads", "n_head", 12, MOST_HEADS);
    config->learns_positions = true;
    gpt_shape *s = read_common(reader, config, "n_head", "transformer.wte.weight");
    config->mlp_width = config_bounded(reader, json, "n_inner", 4 * config->width, 4 * MOST_WIDTH);
    s->embedding_dropout = config_rate(reader, json, "embd_pdrop", 0.1);
    s->attention_dropout = config_rate(reader, json, "attn_pdrop", 0.1);
    s->residual_dropout = config_rate(reader, json, "resid_pdrop", 0.1);
    s->scales_by_width = config_flag(reader, json, "scale_attn_weights", true);
    s->scales_by_layer = config_flag(reader, json, "scale_attn_by_inverse_layer_idx", false);
    const char *gate = config_text(reader, json, "activation_function", "gelu_new");
    if (!text_equal(gate, "gelu_new") && !text_equal(gate, "gelu_pytorch_tanh") && !text_equal(gate, "gelu_fast"))
        config_refuse(reader, "activation_function", "\"%s\" is not supported; gelu_new is", gate);
    if (config_flag(reader, json, "add_cross_attention", false))
        config_refuse(reader, "add_cross_attention", "is not supported");
    config->buffer_suffixes[0] = ".attn.bias";
    config->buffer_suffixes[1] = ".attn.masked_bias";
    return s;
}

static void *bloom_read(config_reader *reader, model_architecture *config) {
    const json_t *json = config->json;
    config->vocabulary = config_size(reader, json, "vocab_size", 250880);
    config->max_positions = MOST_POSITIONS; /* ALiBi has no limit */
    config->width = either_size(reader, json, "n_embed", "hidden_size", 64, MOST_WIDTH);
    config->layers = either_size(reader, json, "num_hidden_layers", "n_layer", 2, MOST_LAYERS);
    config->heads = either_size(reader, json, "num_attention_heads", "n_head", 8, MOST_HEADS);
    gpt_shape *s = read_common(reader, config, "n_head", "transformer.word_embeddings.weight");
    config->mlp_width = 4 * config->width;
    s->attention_dropout = config_rate(reader, json, "attention_dropout", 0);
    s->residual_dropout = config_rate(reader, json, "hidden_dropout", 0);
    s->scales_by_width = true;
    s->residual_after_norm = config_flag(reader, json, "apply_residual_connection_post_layernorm", false);
    if (config_flag(reader, json, "slow_but_exact", false) && config_size(reader, json, "pretraining_tp", 1) > 1)
        config_refuse(reader, "slow_but_exact",
                      "leaves two biases out when pretraining_tp is above 1; set it to false");
    return s;
}

static const gpt_traits gpt2 = {false, "wte", "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"};
static const gpt_traits bloom = {true,
                                 "word_embeddings",
                                 "input_layernorm",
                                 "self_attention.query_key_value",
                                 "self_attention.dense",
                                 "post_attention_layernorm",
                                 "mlp.dense_h_to_4h",
                                 "mlp.dense_4h_to_h"};

const model_family gpt2_family = {"gpt2", "GPT2LMHeadModel", "GPT2ForSequenceClassification",
                                  &gpt2,  gpt2_read,         gpt_build};
const model_family bloom_family = {"bloom", "BloomForCausalLM", "BloomForSequenceClassification",
                                   &bloom,  bloom_read,         gpt_build};
