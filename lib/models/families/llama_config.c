/* The keys of config.json that Llama's descendants share. */
#include "base/text.h"
#include "models/families/llama.h"

static void read_heads(config_reader *reader, model_architecture *config, const llama_defaults *defaults) {
    const json_t *json = config->json;
    config->heads = config_bounded(reader, json, "num_attention_heads", defaults->heads, MOST_HEADS);
    bool derived = !defaults->kv_heads || config_is_null(json, "num_key_value_heads");
    config->kv_heads = config_size(reader, json, "num_key_value_heads", derived ? config->heads : defaults->kv_heads);
    config->head_width = config_size(reader, json, "head_dim",
                                     defaults->head_width ? defaults->head_width : config->width / config->heads);
    if (!defaults->head_width && !config_get(json, "head_dim") && config->width % config->heads)
        config_refuse(reader, "hidden_size", "%" PRId64 " is no multiple of the %" PRId64 " attention heads",
                      config->width, config->heads);
    if (config->heads % config->kv_heads)
        config_refuse(reader, "num_key_value_heads", "%" PRId64 " does not divide the %" PRId64 " attention heads",
                      config->kv_heads, config->heads);
    if (config->heads * config->head_width > MOST_WIDTH)
        config_refuse(reader, "num_attention_heads", "times the head's width is over the limit of %d", MOST_WIDTH);
    if (config->head_width % 2)
        config_refuse(reader, "head_dim", "is %" PRId64 ", but RoPE needs an even width", config->head_width);
}

/* PyTorch counts a negative id from the end. */
static int32_t read_padding_id(config_reader *reader, const model_architecture *config,
                               const llama_defaults *defaults) {
    const int64_t vocabulary = config->vocabulary;
    const bool is_given = config_get(config->json, "pad_token_id") != NULL;
    if (!is_given && (!defaults->has_padding_id || config_is_null(config->json, "pad_token_id")))
        return -1;
    const int64_t id = is_given ? json_get_integer(config->json, "pad_token_id", vocabulary) : defaults->padding_id;
    if (!is_given && id >= vocabulary)
        config_refuse(reader, "pad_token_id",
                      "is missing, and its default of %" PRId64 " is outside the vocabulary of %" PRId64
                      "; set it to an id or to null",
                      id, vocabulary);
    if (id < -vocabulary || id >= vocabulary)
        config_refuse(reader, "pad_token_id", "must be an id in the vocabulary of %" PRId64, vocabulary);
    if (!is_given) /* a classifier also finds the end of its text by this id */
        json_object_set_new(config->json, "pad_token_id", json_integer(id));
    return (int32_t)(id < 0 ? id + vocabulary : id);
}

static gate_kind read_gate(config_reader *reader, const json_t *json, const llama_defaults *defaults) {
    return mlp_read_kind(reader, json, defaults->activation_key ? defaults->activation_key : "hidden_act",
                         defaults->activation ? defaults->activation : "silu", true);
}

static decoder_options read_decoder(config_reader *reader, const model_architecture *config,
                                    const llama_defaults *defaults) {
    const gate_kind gate = read_gate(reader, config->json, defaults);
    const float epsilon =
        (float)config_real(reader, config->json, "rms_norm_eps", defaults->epsilon != 0 ? defaults->epsilon : 1e-6);
    return (decoder_options){
        .attention_norm = "input_layernorm",
        .mlp_norm = "post_attention_layernorm",
        .norm = {NORM_RMS, epsilon},
        .attention = {.query = "self_attn.q_proj",
                      .key = "self_attn.k_proj",
                      .value = "self_attn.v_proj",
                      .output = "self_attn.o_proj",
                      .layout = {.heads = config->heads,
                                 .kv_heads = config->kv_heads,
                                 .head_width = config->head_width,
                                 .scale = 1 / sqrtf((float)config->head_width)},
                      .dropout_name = "self_attn",
                      .dropout = config_rate(reader, config->json, "attention_dropout", 0)},
        .mlp = {.kind = gate,
                .gate = "mlp.gate_proj",
                .up = "mlp.up_proj",
                .down = "mlp.down_proj",
                .hidden_width = config->mlp_width},
    };
}

llama_shape *llama_read_shape(config_reader *reader, model_architecture *config, const llama_defaults *defaults) {
    json_t *json = config->json;
    config->layers = config_bounded(reader, json, "num_hidden_layers", defaults->layers, MOST_LAYERS);
    config->vocabulary = config_size(reader, json, "vocab_size", defaults->vocabulary);
    config->max_positions =
        config_bounded(reader, json, "max_position_embeddings", defaults->max_positions, MOST_POSITIONS);
    config->width = config_bounded(reader, json, "hidden_size", defaults->width, MOST_WIDTH);
    config->mlp_width = config_bounded(reader, json, "intermediate_size", defaults->mlp_width, MOST_WIDTH);
    config->tied_source =
        config_flag(reader, json, "tie_word_embeddings", defaults->tied) ? "model.embed_tokens.weight" : NULL;
    config->base_prefix = "model.";
    config->buffer_suffixes[0] = "rotary_emb.inv_freq";
    llama_shape *s = allocate(1, sizeof *s + (size_t)config->layers * sizeof *s->layers);
    s->padding_id = read_padding_id(reader, config, defaults);
    s->rope = rope_read(reader, json, config->max_positions, defaults->rope_theta, &defaults->rope, &s->sliding_rope);
    read_heads(reader, config, defaults);
    rope_check_width(reader, &s->rope, config->head_width);
    s->decoder = read_decoder(reader, config, defaults);
    s->embedding_scale = s->input_scale = 1;
    s->final_norm = "norm";
    return s;
}

void llama_read_attention_bias(config_reader *reader, const model_architecture *config, llama_shape *s) {
    attention_options *attention = &s->decoder.attention;
    attention->qkv_bias = attention->output_bias = config_flag(reader, config->json, "attention_bias", false);
}

void llama_add_head_norms(llama_shape *s) {
    s->decoder.attention.query_norm = "self_attn.q_norm";
    s->decoder.attention.key_norm = "self_attn.k_norm";
    s->decoder.attention.head_norm = s->decoder.norm;
}

/* transformers still takes two older names, in any family. */
static const char *current_type_name(const char *type) {
    return text_equal(type, "attention") ? "full_attention" : text_equal(type, "mamba") ? "linear_attention" : type;
}

bool llama_layer_has_type(config_reader *reader, const model_architecture *config, int64_t index, const char *name) {
    const json_t *types = config_get(config->json, "layer_types");
    const char *type = current_type_name(json_string_value(json_array_get(types, (size_t)index)));
    if ((int64_t)json_array_size(types) != config->layers)
        config_refuse(reader, "layer_types", "must list each of the %" PRId64 " layers", config->layers);
    if (!text_equal(type, name) && !text_equal(type, "full_attention"))
        config_refuse(reader, "layer_types", "may hold only full_attention and %s", name);
    return text_equal(type, name);
}

int64_t llama_read_window(config_reader *reader, const model_architecture *config, llama_shape *s, int64_t fallback) {
    const json_t *json = config->json;
    const int64_t window =
        config_is_null(json, "sliding_window") ? 0 : config_size(reader, json, "sliding_window", fallback);
    for (int64_t index = 0; index < config->layers; index++)
        s->layers[index].window = window;
    return window;
}

void llama_read_layer_types(config_reader *reader, const model_architecture *config, llama_shape *s, int64_t window) {
    if (!config_get(config->json, "layer_types"))
        return;
    for (int64_t index = 0; index < config->layers; index++) {
        const bool slides = llama_layer_has_type(reader, config, index, "sliding_attention");
        if (slides && !window)
            config_refuse(reader, "layer_types", "has sliding_attention, but the config sets no window");
        s->layers[index].window = slides ? window : 0;
    }
}

void llama_read_window_pattern(config_reader *reader, const model_architecture *config, llama_shape *s, int64_t period,
                               int64_t default_window) {
    const int64_t window = llama_read_window(reader, config, s, default_window);
    if (!window && period > 1 && !config_get(config->json, "layer_types"))
        config_refuse(reader, "sliding_window", "is null, but without layer_types some layers slide");
    for (int64_t index = period - 1; index < config->layers; index += period)
        s->layers[index].window = 0;
    llama_read_layer_types(reader, config, s, window);
}

bool llama_read_mixers(config_reader *reader, const model_architecture *config, llama_shape *s, const char *name,
                       mixer_kind mixer) {
    if (!config_get(config->json, "layer_types"))
        return false;
    for (int64_t index = 0; index < config->layers; index++)
        s->layers[index].mixer = llama_layer_has_type(reader, config, index, name) ? mixer : MIXER_ATTENTION;
    return true;
}

void llama_read_experts(config_reader *reader, model_architecture *config, llama_shape *s, const char *count_key,
                        const char *other_count_key) {
    experts_read_counts(reader, config, count_key, other_count_key, "num_experts_per_tok", &s->decoder.experts);
    config->router_balance = config_real(reader, config->json, "router_aux_loss_coef", 0.001);
    for (int64_t index = 0; index < config->layers; index++)
        s->layers[index].has_experts = true;
}
