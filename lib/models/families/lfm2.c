/* LFM2 and LFM2.5: most layers have a short convolution in attention's place. Attention has a norm of each query and
 * key head, and nearly every tensor has a name of its own. */
#include "models/families/llama.h"

static int64_t read_mlp_width(config_reader *reader, const model_architecture *config) {
    const json_t *json = config->json;
    const int64_t stated = config_bounded(reader, json, "block_ff_dim", config->mlp_width, MOST_WIDTH);
    if (!config_flag(reader, json, "block_auto_adjust_ff_dim", true))
        return stated;
    const int64_t shrunk = 2 * stated / 3;
    double width = (double)shrunk;
    if (!config_is_null(json, "block_ffn_dim_multiplier")) {
        const double multiple = (double)config_size(reader, json, "block_multiple_of", 256);
        width = multiple * ceil(floor(config_real(reader, json, "block_ffn_dim_multiplier", 1) * width) / multiple);
    }
    if (width >= 1 && width <= MOST_WIDTH)
        return (int64_t)width;
    config_refuse(reader, "block_auto_adjust_ff_dim", "gives the MLP a width of %.0f; it must be from 1 to %d", width,
                  MOST_WIDTH);
    return 1;
}

/* Without either key, every layer has attention. */
static void read_mixers(config_reader *reader, const model_architecture *config, llama_shape *s) {
    static const char key[] = "full_attn_idxs";
    if (llama_read_mixers(reader, config, s, "conv", MIXER_SHORT_CONVOLUTION) || !config_get(config->json, key))
        return;
    for (int64_t index = 0; index < config->layers; index++)
        if (!config_lists_layer(reader, config->json, key, index))
            s->layers[index].mixer = MIXER_SHORT_CONVOLUTION;
}

static void name_tensors(llama_shape *s) {
    decoder_options *layer = &s->decoder;
    s->final_norm = "embedding_norm";
    layer->attention_norm = "operator_norm";
    layer->mlp_norm = "ffn_norm";
    layer->attention.output = "self_attn.out_proj";
    layer->attention.query_norm = "self_attn.q_layernorm";
    layer->attention.key_norm = "self_attn.k_layernorm";
    layer->short_convolution.input = "conv.in_proj";
    layer->short_convolution.convolution = "conv.conv";
    layer->short_convolution.output = "conv.out_proj";
    layer->mlp.gate = "feed_forward.w1";
    layer->mlp.up = "feed_forward.w3";
    layer->mlp.down = "feed_forward.w2";
}

static void *lfm2_read(config_reader *reader, model_architecture *config) {
    static const llama_defaults defaults = {.vocabulary = 65536,
                                            .max_positions = 128000,
                                            .layers = 32,
                                            .width = 2560,
                                            .mlp_width = 12288,
                                            .heads = 32,
                                            .kv_heads = 8,
                                            .rope_theta = 1e6,
                                            .tied = true,
                                            .has_padding_id = true};
    json_t *json = config->json;
    if (config_get(json, "tie_embedding")) /* the older key, which wins */
        json_object_set_new(json, "tie_word_embeddings",
                            json_boolean(config_flag(reader, json, "tie_embedding", true)));
    llama_shape *s = llama_read_shape(reader, config, &defaults);
    decoder_options *layer = &s->decoder;
    name_tensors(s);
    layer->norm.epsilon = (float)config_real(reader, json, "norm_eps", 1e-5);
    layer->attention.head_norm = layer->norm;
    layer->attention.dropout = 0, layer->mlp.kind = GATE_SWIGLU; /* whatever Llama's keys say */
    layer->mlp.hidden_width = config->mlp_width = read_mlp_width(reader, config);
    layer->short_convolution.taps = config_bounded(reader, json, "conv_L_cache", 3, MOST_TAPS);
    layer->short_convolution.bias = config_flag(reader, json, "conv_bias", false);
    read_mixers(reader, config, s);
    return s;
}

const model_family lfm2_family = {"lfm2", "Lfm2ForCausalLM", NULL, lfm2_read, llama_build};
