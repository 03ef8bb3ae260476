/* Qwen3.5: most layers, by default three in four, have a gated DeltaNet in attention's place. Attention is Qwen3's with
 * a gate on each head, and only the start of a head has RoPE. Its norms multiply by 1 + their weight. */
#include "base/text.h"
#include "models/families/llama.h"

static const llama_defaults dense_defaults = {.vocabulary = 248320,
                                              .max_positions = 32768,
                                              .layers = 32,
                                              .width = 4096,
                                              .mlp_width = 12288,
                                              .heads = 16,
                                              .kv_heads = 4,
                                              .head_width = 256,
                                              .rope_theta = 1e4,
                                              .rope = {.partial_factor = 0.25}};

static delta_layout read_linear_heads(config_reader *reader, const json_t *json) {
    delta_layout heads;
    heads.key_heads = config_bounded(reader, json, "linear_num_key_heads", 16, MOST_HEADS);
    heads.value_heads = config_bounded(reader, json, "linear_num_value_heads", 32, MOST_HEADS);
    heads.key_width = config_bounded(reader, json, "linear_key_head_dim", 128, DELTA_MOST_KEY_WIDTH);
    heads.value_width = config_bounded(reader, json, "linear_value_head_dim", 128, MOST_WIDTH);
    if (heads.value_heads % heads.key_heads)
        config_refuse(reader, "linear_num_key_heads", "%" PRId64 " does not divide the %" PRId64 " value heads",
                      heads.key_heads, heads.value_heads);
    if (delta_qkv_width(&heads) > MOST_WIDTH)
        config_refuse(reader, "linear_num_value_heads",
                      "gives the convolution %" PRId64 " channels, over the limit of %d", delta_qkv_width(&heads),
                      MOST_WIDTH);
    return heads;
}

static void read_mixers(config_reader *reader, model_architecture *config, llama_shape *s) {
    deltanet_options *deltanet = &s->decoder.deltanet;
    if (s->decoder.mlp.kind != GATE_SWIGLU)
        config_refuse(reader, "hidden_act", "must be silu, since the DeltaNet's convolution has no other");
    deltanet->name = "linear_attn";
    deltanet->layout = read_linear_heads(reader, config->json);
    deltanet->taps = config_bounded(reader, config->json, "linear_conv_kernel_dim", 4, MOST_TAPS);
    deltanet->epsilon = s->decoder.norm.epsilon;
    config->linear_key_heads = deltanet->layout.key_heads;
    if (llama_read_mixers(reader, config, s, "linear_attention", MIXER_DELTANET))
        return;
    const int64_t interval = config_size(reader, config->json, "full_attention_interval", 4);
    for (int64_t index = 0; index < config->layers; index++)
        s->layers[index].mixer = (index + 1) % interval ? MIXER_DELTANET : MIXER_ATTENTION;
}

/* Published configs have these two keys. transformers ignores them, but servers heed them, so with other values the
 * same weights would mean two models. */
static void refuse_other_gates(config_reader *reader, const json_t *json) {
    const char *gate = config_text(reader, json, "output_gate_type", "silu");
    if (!text_equal(gate, "silu") && !text_equal(gate, "swish"))
        config_refuse(reader, "output_gate_type", "\"%s\" is not supported; silu and swish are", gate);
    if (!config_flag(reader, json, "attn_output_gate", true))
        config_refuse(reader, "attn_output_gate", "must be true: attention without its gate is not supported");
}

static llama_shape *read_shape(config_reader *reader, model_architecture *config, const llama_defaults *defaults) {
    llama_shape *s = llama_read_shape(reader, config, defaults);
    s->decoder.norm.kind = NORM_OFFSET;
    llama_read_attention_bias(reader, config, s);
    llama_add_head_norms(s);
    s->decoder.attention.gated = true;
    read_mixers(reader, config, s);
    refuse_other_gates(reader, config->json);
    config->unused_prefixes[0] = "mtp."; /* the layer that drafts tokens */
    config->unused_prefixes[1] = "model.visual.";
    return s;
}

static void *qwen3_5_read(config_reader *reader, model_architecture *config) {
    return read_shape(reader, config, &dense_defaults);
}

/* Every layer has experts, and a shared expert beside them. */
static void *qwen3_5_moe_read(config_reader *reader, model_architecture *config) {
    const json_t *json = config->json;
    llama_defaults defaults = dense_defaults;
    defaults.layers = 40, defaults.width = 2048, defaults.kv_heads = 2;
    llama_shape *s = read_shape(reader, config, &defaults);
    config->mlp_width = config_bounded(reader, json, "shared_expert_intermediate_size", 512, MOST_WIDTH);
    s->decoder.experts =
        (experts_options){.router = "mlp.gate",
                          .experts = "mlp.experts",
                          .count = 256,
                          .top_k = 8,
                          .hidden_width = config_bounded(reader, json, "moe_intermediate_size", 512, MOST_WIDTH),
                          .rescales = true,
                          .kind = s->decoder.mlp.kind,
                          .shared = {.kind = s->decoder.mlp.kind,
                                     .gate = "mlp.shared_expert.gate_proj",
                                     .up = "mlp.shared_expert.up_proj",
                                     .down = "mlp.shared_expert.down_proj",
                                     .hidden_width = config->mlp_width},
                          .shared_gate = "mlp.shared_expert_gate"};
    llama_read_experts(reader, config, s, "num_experts", NULL);
    return s;
}

const model_family qwen3_5_text_family = {"qwen3_5_text", "Qwen3_5ForCausalLM", "Qwen3_5TextForSequenceClassification",
                                          qwen3_5_read, llama_build};
const model_family qwen3_5_moe_text_family = {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", NULL, qwen3_5_moe_read,
                                              llama_build};
