#include "base/text.h"
#include "models/families/llama.h"

/* What transformers' class for a model type builds, and assumes where a key is missing. */
typedef struct {
    int64_t vocabulary, mlp_width, max_positions;
    int64_t kv_heads, head_width; /* 0: derived from the heads */
    bool reads_attention_bias, reads_mlp_bias, has_qkv_bias, has_head_norms;
    enum { WINDOW_NEVER, WINDOW_UNLESS_NULL, WINDOW_IF_SWITCHED_ON } window;
} llama_traits;

static void read_windows(config_reader *reader, const model_architecture *config, llama_shape *s) {
    const llama_traits *traits = config->family->traits;
    const json_t *json = config->json;
    if (traits->window == WINDOW_NEVER)
        return;
    bool switched = traits->window == WINDOW_IF_SWITCHED_ON;
    bool off =
        config_is_null(json, "sliding_window") || (switched && !config_flag(reader, json, "use_sliding_window", false));
    int64_t window = off ? 0 : config_size(reader, json, "sliding_window", 4096);
    double first_windowed = switched ? config_real(reader, json, "max_window_layers", 28) : 0;
    const json_t *types = config_get(json, "layer_types");
    if (types && (int64_t)json_array_size(types) != config->layers)
        config_refuse(reader, "layer_types", "must list each of the %" PRId64 " layers", config->layers);
    for (int64_t layer = 0; layer < config->layers; layer++) {
        const char *type = json_string_value(json_array_get(types, (size_t)layer));
        bool sliding = types ? text_equal(type, "sliding_attention") : (double)layer >= first_windowed;
        if (types && !sliding && !text_equal(type, "full_attention"))
            config_refuse(reader, "layer_types", "may hold only full_attention and sliding_attention");
        if (types && sliding && off)
            config_refuse(reader, "layer_types", "has sliding_attention, but the config sets no window");
        s->windows[layer] = sliding ? window : 0;
    }
}

static void read_heads(config_reader *reader, model_architecture *config, llama_shape *s) {
    const llama_traits *traits = config->family->traits;
    const json_t *json = config->json;
    config->heads = config_bounded(reader, json, "num_attention_heads", 32, MOST_HEADS);
    bool derived = !traits->kv_heads || config_is_null(json, "num_key_value_heads");
    config->kv_heads = config_size(reader, json, "num_key_value_heads", derived ? config->heads : traits->kv_heads);
    config->head_width =
        config_size(reader, json, "head_dim", traits->head_width ? traits->head_width : config->width / config->heads);
    if (!traits->head_width && !config_get(json, "head_dim") && config->width % config->heads)
        config_refuse(reader, "hidden_size", "%" PRId64 " is no multiple of the %" PRId64 " attention heads",
                      config->width, config->heads);
    if (config->heads % config->kv_heads)
        config_refuse(reader, "num_key_value_heads", "%" PRId64 " does not divide the %" PRId64 " attention heads",
                      config->kv_heads, config->heads);
    if (config->heads * config->head_width > MOST_WIDTH)
        config_refuse(reader, "num_attention_heads", "times the head's width is over the limit of %d", MOST_WIDTH);
    if (config->head_width % 2)
        config_refuse(reader, "head_dim", "is %" PRId64 ", but RoPE needs an even width", config->head_width);
    s->output_bias = traits->reads_attention_bias && config_flag(reader, json, "attention_bias", false);
    s->qkv_bias = s->output_bias || traits->has_qkv_bias;
    s->head_norms = traits->has_head_norms;
    s->attention_dropout = config_rate(reader, json, "attention_dropout", 0);
}

/* PyTorch counts a negative id from the end. */
static int32_t read_padding_id(config_reader *reader, const json_t *json, int64_t vocabulary) {
    if (!config_get(json, "pad_token_id"))
        return -1;
    int64_t id = json_get_integer(json, "pad_token_id", vocabulary);
    if (id < -vocabulary || id >= vocabulary)
        config_refuse(reader, "pad_token_id", "must be an id in the vocabulary of %" PRId64, vocabulary);
    return (int32_t)(id < 0 ? id + vocabulary : id);
}

static void *llama_read(config_reader *reader, model_architecture *config) {
    const llama_traits *traits = config->family->traits;
    json_t *json = config->json;
    config->layers = config_bounded(reader, json, "num_hidden_layers", 32, MOST_LAYERS);
    llama_shape *s = allocate(1, sizeof *s + (size_t)config->layers * sizeof *s->windows);
    config->vocabulary = config_size(reader, json, "vocab_size", traits->vocabulary);
    config->max_positions =
        config_bounded(reader, json, "max_position_embeddings", traits->max_positions, MOST_POSITIONS);
    config->width = config_bounded(reader, json, "hidden_size", 4096, MOST_WIDTH);
    config->mlp_width = config_bounded(reader, json, "intermediate_size", traits->mlp_width, MOST_WIDTH);
    s->mlp_bias = traits->reads_mlp_bias && config_flag(reader, json, "mlp_bias", false);
    s->norm_epsilon = (float)config_real(reader, json, "rms_norm_eps", 1e-6);
    config->tied_source = config_flag(reader, json, "tie_word_embeddings", false) ? "model.embed_tokens.weight" : NULL;
    s->padding_id = read_padding_id(reader, json, config->vocabulary);
    s->rope = rope_read(reader, json, config->max_positions);
    read_heads(reader, config, s);
    read_windows(reader, config, s);
    const char *gate = config_text(reader, json, "hidden_act", "silu");
    if (!text_equal(gate, "silu") && !text_equal(gate, "swish"))
        config_refuse(reader, "hidden_act", "\"%s\" is not supported; silu is", gate);
    config->base_prefix = "model.";
    config->buffer_suffixes[0] = "rotary_emb.inv_freq";
    return s;
}

static const llama_traits llama = {32000, 11008, 2048, .reads_attention_bias = true, .reads_mlp_bias = true};
static const llama_traits mistral = {32000, 14336, 131072, .kv_heads = 8, .window = WINDOW_UNLESS_NULL};
static const llama_traits qwen2 = {
    151936, 22016, 32768, .kv_heads = 32, .has_qkv_bias = true, .window = WINDOW_IF_SWITCHED_ON};
static const llama_traits qwen3 = {151936,
                                   22016,
                                   32768,
                                   .kv_heads = 32,
                                   .head_width = 128,
                                   .reads_attention_bias = true,
                                   .has_head_norms = true,
                                   .window = WINDOW_IF_SWITCHED_ON};

const model_family llama_family = {"llama", "LlamaForCausalLM", "LlamaForSequenceClassification",
                                   &llama,  llama_read,         llama_build};
const model_family mistral_family = {"mistral", "MistralForCausalLM", "MistralForSequenceClassification",
                                     &mistral,  llama_read,           llama_build};
const model_family qwen2_family = {"qwen2", "Qwen2ForCausalLM", "Qwen2ForSequenceClassification",
                                   &qwen2,  llama_read,         llama_build};
const model_family qwen3_family = {"qwen3", "Qwen3ForCausalLM", "Qwen3ForSequenceClassification",
                                   &qwen3,  llama_read,         llama_build};
