/* The keys of Gemma 4's config.json. */
#include "base/text.h"
#include "models/families/gemma4.h"

static const char default_rope[] =
    "{\"sliding_attention\": {\"rope_type\": \"default\", \"rope_theta\": 1e4}, \"full_attention\": "
    "{\"rope_type\": \"proportional\", \"partial_rotary_factor\": 0.25, \"rope_theta\": 1e6}}";
static const char by_layer_key[] = "per_layer_config", sharing_key[] = "num_kv_shared_layers";

static const llama_defaults gemma4_defaults = {.vocabulary = 262144,
                                               .max_positions = 131072,
                                               .layers = 30,
                                               .width = 2304,
                                               .mlp_width = 9216,
                                               .heads = 8,
                                               .kv_heads = 4,
                                               .head_width = 256,
                                               .rope_theta = 1e6,
                                               .rope = {.parameters = default_rope, .sliding_theta = 1e4},
                                               .activation_key = "hidden_activation",
                                               .activation = "gelu_pytorch_tanh",
                                               .tied = true,
                                               .has_padding_id = true};

/* ---- The heads, which differ by layer type ---- */

static void read_heads(config_reader *reader, const json_t *object, const char *width_key, const char *kv_key,
                       attention_layout *layout) {
    layout->head_width = config_bounded(reader, object, width_key, layout->head_width, MOST_WIDTH / layout->heads);
    if (layout->head_width % 2)
        config_refuse(reader, width_key, "is %" PRId64 ", but RoPE needs an even width", layout->head_width);
    if (kv_key)
        layout->kv_heads = config_size(reader, object, kv_key, layout->kv_heads);
    if (kv_key && layout->heads % layout->kv_heads)
        config_refuse(reader, kv_key, "%" PRId64 " does not divide the %" PRId64 " attention heads", layout->kv_heads,
                      layout->heads);
}

/* Sorts the entries of per_layer_config by layer. Their keys are numbers, perhaps with leading zeros. */
static void list_overrides(config_reader *reader, const model_architecture *config, const json_t **of_layer) {
    json_t *by_layer = config_get(config->json, by_layer_key), *entry;
    if (by_layer && !json_is_object(by_layer))
        config_refuse(reader, by_layer_key, "must be an object or null");
    const char *number;
    json_object_foreach (by_layer, number, entry) {
        const int64_t index = *number && !number[strspn(number, "0123456789")] ? strtoll(number, NULL, 10) : -1;
        const size_t known = !!json_object_get(entry, "head_dim") + !!json_object_get(entry, "num_key_value_heads");
        if (index < 0 || index >= config->layers)
            config_refuse(reader, by_layer_key, "names the layer \"%s\", but the model has %" PRId64, number,
                          config->layers);
        else if (!json_is_object(entry) || json_object_size(entry) != known)
            config_refuse(reader, by_layer_key, "may set only head_dim and num_key_value_heads");
        else
            of_layer[index] = entry;
    }
}

/* As transformers has written it since 5.15. */
static void read_heads_by_layer(config_reader *reader, const model_architecture *config, gemma4_shape *s) {
    const json_t **of_layer = NEW_ARRAY(const json_t *, config->layers);
    list_overrides(reader, config, of_layer);
    const attention_layout usual[] = {s->types[GEMMA4_SLIDING].attention.layout,
                                      s->types[GEMMA4_FULL].attention.layout};
    bool is_known[GEMMA4_LAYER_TYPES] = {0};
    for (int64_t index = 0; index < config->layers; index++) {
        const gemma4_layer_type type = s->layers[index];
        attention_layout own = usual[type], *kept = &s->types[type].attention.layout;
        read_heads(reader, of_layer[index], "head_dim", "num_key_value_heads", &own);
        if (is_known[type] && (own.head_width != kept->head_width || own.kv_heads != kept->kv_heads))
            config_refuse(reader, by_layer_key, "gives layer %" PRId64 " other heads than earlier layers of its type",
                          index);
        *kept = own;
        is_known[type] = true;
    }
    free(of_layer);
}

static int64_t common_divisor(int64_t a, int64_t b) {
    return b ? common_divisor(b, a % b) : a;
}

static void read_unlike_heads(config_reader *reader, model_architecture *config, gemma4_shape *s) {
    attention_options *full = &s->types[GEMMA4_FULL].attention;
    full->keys_are_values = config_flag(reader, config->json, "attention_k_eq_v", false);
    config->reads_per_layer_config = true;
    if (json_object_get(config->json, by_layer_key)) { /* even a null one overrides the published spelling */
        read_heads_by_layer(reader, config, s);
    } else {
        full->layout.head_width = 512;
        read_heads(reader, config->json, "global_head_dim", full->keys_are_values ? "num_global_key_value_heads" : NULL,
                   &full->layout);
    }
    config->head_width = config->kv_heads = 0;
    for (int64_t index = 0; index < config->layers; index++) {
        const gemma4_attention *own = &s->types[s->layers[index]];
        rope_check_width(reader, &own->rope, own->attention.layout.head_width);
        config->head_width = MAX(config->head_width, own->attention.layout.head_width);
        config->kv_heads = common_divisor(own->attention.layout.kv_heads, config->kv_heads);
    }
}

/* ---- The rest ---- */

/* Each layer that reuses keys and values takes those of the last layer of its type that has its own. */
static void read_sharing(config_reader *reader, const model_architecture *config, gemma4_shape *s) {
    s->first_reusing = config->layers - config_count(reader, config->json, sharing_key, 0, config->layers);
    s->doubles_mlp = config_flag(reader, config->json, "use_double_wide_mlp", false);
    int64_t last_own[] = {-1, -1};
    for (int64_t index = 0; index < config->layers; index++) {
        const gemma4_layer_type type = s->layers[index];
        if (index < s->first_reusing)
            last_own[type] = index;
        else if ((s->types[type].kv_source = last_own[type]) < 0)
            config_refuse(reader, sharing_key, "leaves no %s layer with keys and values of its own",
                          type == GEMMA4_FULL ? "full" : "sliding");
    }
}

static attention_options read_attention(config_reader *reader, const model_architecture *config, llama_shape *common) {
    const char *both_ways = config_text(reader, config->json, "use_bidirectional_attention", "vision");
    if (!text_equal(both_ways, "vision"))
        config_refuse(reader, "use_bidirectional_attention",
                      "must be null or \"vision\": attention in both directions is not supported");
    llama_read_attention_bias(reader, config, common);
    llama_add_head_norms(common);
    attention_options attention = common->decoder.attention;
    attention.normalizes_values = true;
    attention.layout.scale = 1;
    return attention;
}

static gemma4_shape *read_shape(config_reader *reader, model_architecture *config, const llama_defaults *defaults,
                                int64_t default_window) {
    llama_shape *common = llama_read_shape(reader, config, defaults);
    llama_read_window_pattern(reader, config, common, 6, default_window);
    common->layers[config->layers - 1].window = 0; /* transformers makes it full, whatever layer_types says */
    const attention_options attention = read_attention(reader, config, common);
    gemma4_shape *s = allocate(1, sizeof *s + (size_t)config->layers * sizeof *s->layers);
    *s = (gemma4_shape){.padding_id = common->padding_id,
                        .norm = common->decoder.norm,
                        .logits = {.cap = config_cap(reader, config->json, "final_logit_softcapping", 0)},
                        .types = {{attention, common->sliding_rope, -1}, {attention, common->rope, -1}},
                        .mlp = common->decoder.mlp};
    for (int64_t index = 0; index < config->layers; index++) {
        s->layers[index] = common->layers[index].window ? GEMMA4_SLIDING : GEMMA4_FULL;
        s->types[s->layers[index]].attention.layout.window = common->layers[index].window;
    }
    free(common);
    read_unlike_heads(reader, config, s);
    read_sharing(reader, config, s);
    return s;
}

static void read_per_layer_inputs(config_reader *reader, const model_architecture *config, gemma4_shape *s) {
    static const char vocabulary_key[] = "vocab_size_per_layer_input";
    const int64_t width =
        config_count(reader, config->json, "hidden_size_per_layer_input", 256, MOST_WIDTH / config->layers);
    if (!width)
        return;
    s->per_layer = (per_layer_options){.width = width,
                                       .vocabulary = config_size(reader, config->json, vocabulary_key, 262144),
                                       .padding_id = s->padding_id,
                                       .kind = s->mlp.kind,
                                       .norm = s->norm};
    if (s->per_layer.vocabulary < config->vocabulary)
        config_refuse(reader, vocabulary_key, "is %" PRId64 ", but each of the %" PRId64 " tokens needs a row",
                      s->per_layer.vocabulary, config->vocabulary);
}

static void read_experts(config_reader *reader, const model_architecture *config, gemma4_shape *s) {
    static const char *const needed[] = {"num_experts", "top_k_experts", "moe_intermediate_size"};
    if (!config_flag(reader, config->json, "enable_moe_block", false))
        return;
    for (size_t i = 0; i < COUNT(needed); i++)
        if (!config_get(config->json, needed[i]))
            config_refuse(reader, needed[i], "must be given with enable_moe_block");
    s->experts = (experts_options){.router = "router.proj",
                                   .experts = "experts",
                                   .router_is_linear = true,
                                   .count = 1,
                                   .top_k = 1,
                                   .hidden_width = config_bounded(reader, config->json, needed[2], 1, MOST_WIDTH),
                                   .rescales = true,
                                   .scales = "router.per_expert_scale",
                                   .kind = s->mlp.kind};
    experts_read_counts(reader, config, needed[0], NULL, needed[1], &s->experts);
}

void *gemma4_read(config_reader *reader, model_architecture *config) {
    gemma4_shape *s = read_shape(reader, config, &gemma4_defaults, 512);
    read_per_layer_inputs(reader, config, s);
    read_experts(reader, config, s);
    return s;
}

void *gemma4_unified_read(config_reader *reader, model_architecture *config) {
    llama_defaults defaults = gemma4_defaults;
    defaults.max_positions = 262144;
    return read_shape(reader, config, &defaults, 1024);
}
