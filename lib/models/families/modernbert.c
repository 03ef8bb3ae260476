/* ModernBERT: an encoder with norms before its branches, RoPE, a gated MLP, and layers that see only nearby tokens. */
#include "models/families/families.h"
#include "models/layers/encoder.h"
#include "models/layers/encoder_head.h"
#include "models/layers/rope.h"

/* A block of its own, since a tuned prompt comes between the words' embedding and this. */
typedef struct {
    norm_layer norm;
    dropout_site dropout;
} embedding_weights;

static tensor *embeddings_forward(tape *t, const void *weights, tensor *x) {
    const embedding_weights *w = weights;
    return op_dropout(t, consume(op_norm(t, consume(x), &w->norm)), w->dropout, NULL);
}

/* The head reads the first token, which now stands for all. */
static tensor *mean_forward(tape *t, const void *weights, tensor *x) {
    (void)weights;
    return op_record_mean(t, consume(x));
}

/* The rest is the config, and the table from the files' tensors to these weights. */

typedef struct {
    int32_t padding_id;
    float embedding_dropout, deviation, cutoff;
    encoder_options layer;
    encoder_head_options head;
    rope_settings global_rope, local_rope;
    int64_t window;
    bool is_local[]; /* for each layer */
} modernbert_shape;

static void declare_embeddings(model *self, const modernbert_shape *s) {
    declare_embedding(self, "embeddings.tok_embeddings", s->padding_id);
    const scope in = scope_new(self, "model.embeddings.");
    embedding_weights *w = NEW(embedding_weights);
    w->norm = norm_declare(&in, "norm", self->architecture->width, s->layer.norm);
    w->dropout = declare_dropout(&in, "drop", s->embedding_dropout);
    PUSH(&self->blocks, (block){embeddings_forward, w, .groups = {in.group}});
}

static void declare_layers(model *self, const modernbert_shape *s, int64_t positions) {
    const model_architecture *config = self->architecture;
    device *on = self->parameters.device;
    const rope_tables global = rope_table(&s->global_rope, on, config->head_width, positions),
                      local = rope_table(&s->local_rope, on, config->head_width, positions);
    for (int64_t index = 0; index < config->layers; index++) {
        encoder_options layer = s->layer;
        layer.attention_norm = index ? "attn_norm" : NULL; /* the embedding's norm has just run */
        layer.attention.rope = s->is_local[index] ? local : global;
        layer.attention.layout.window = s->is_local[index] ? s->window : 0;
        encoder_declare(self, "model.layers", index, &layer);
    }
}

/* Every matrix is drawn from a truncated normal, even the padding token's row. */
static void settle_random_weights(model *self, const modernbert_shape *s) {
    const model_architecture *config = self->architecture;
    EACH (view, &self->parameters.views) {
        if (view->init != INIT_NORMAL)
            continue;
        const bool ends_branch = text_ends(view->name, ".Wo.weight") || text_ends(view->name, ".dense.weight");
        view->gain = view->owner->role == ROLE_HEAD ? 1 / sqrtf((float)config->width)
                     : ends_branch                  ? s->deviation / sqrtf(2 * (float)config->layers)
                                                    : s->deviation;
        view->cutoff = s->cutoff;
        view->zeroed_row = -1;
    }
}

static void modernbert_build(model *self, int64_t positions) {
    const modernbert_shape *s = self->architecture->shape;
    declare_embeddings(self, s);
    declare_layers(self, s, positions);
    encoder_declare_final_norm(self, "model.final_norm", s->layer.norm);
    if (!s->layer.head_reads_first_token)
        PUSH(&self->blocks, (block){.forward = mean_forward});
    encoder_head_declare(self, &s->head);
    settle_random_weights(self, s);
}

static void read_sizes(config_reader *reader, model_architecture *config) {
    const json_t *json = config->json;
    config->vocabulary = config_size(reader, json, "vocab_size", 50368);
    config->width = config_bounded(reader, json, "hidden_size", 768, MOST_WIDTH);
    config->layers = config_bounded(reader, json, "num_hidden_layers", 22, MOST_LAYERS);
    config->heads = config->kv_heads = config_bounded(reader, json, "num_attention_heads", 12, MOST_HEADS);
    config->mlp_width = config_bounded(reader, json, "intermediate_size", 1152, 4 * (int64_t)MOST_WIDTH);
    config->max_positions = config_bounded(reader, json, "max_position_embeddings", 8192, MOST_POSITIONS);
    config->head_width = MAX(config->width / config->heads, 1);
    if (config->width % (2 * config->heads))
        config_refuse(reader, "num_attention_heads",
                      "%" PRId64 " does not cut the width of %" PRId64 " into heads of even width", config->heads,
                      config->width);
    if (config_size(reader, json, "head_dim", config->head_width) != config->head_width)
        config_refuse(reader, "head_dim", "must be hidden_size over num_attention_heads");
}

/* A token sees half of `local_attention` on either side. transformers 5 also takes that half as `sliding_window`. */
static void read_windows(config_reader *reader, const model_architecture *config, modernbert_shape *s) {
    const json_t *json = config->json, *types = config_get(json, "layer_types");
    const int64_t half = config_bounded(reader, json, "local_attention", 128, MOST_POSITIONS) / 2;
    if (config_size(reader, json, "sliding_window", half) != half)
        config_refuse(reader, "sliding_window", "must be half of local_attention");
    s->window = half + 1;
    const int64_t period = config_size(reader, json, "global_attn_every_n_layers", 3);
    for (int64_t index = 0; index < config->layers; index++) {
        const char *type = json_string_value(json_array_get(types, (size_t)index));
        s->is_local[index] = types ? text_equal(type, "sliding_attention") : index % period != 0;
        if (types && ((int64_t)json_array_size(types) != config->layers ||
                      !(s->is_local[index] || text_equal(type, "full_attention"))))
            config_refuse(reader, "layer_types",
                          "must list full_attention or sliding_attention for each of the %" PRId64 " layers",
                          config->layers);
    }
}

/* transformers 4 has a key for each theta, where a null one for the local layers means the global one. */
static void read_rope(config_reader *reader, const model_architecture *config, modernbert_shape *s) {
    static const char global_key[] = "global_rope_theta", local_key[] = "local_rope_theta";
    static const rope_dialect dialect = {.sliding_theta = 10000, .sliding_theta_key = local_key};
    const double usual_theta = 160000;
    json_t *json = config->json;
    if (config_get(json, "rope_scaling"))
        config_refuse(reader, "rope_scaling",
                      "is not supported for this family; give rope_parameters for each layer type");
    if (config_is_null(json, local_key))
        json_object_set_new(json, local_key, json_real(config_real(reader, json, global_key, usual_theta)));
    json_t *respelt = json_copy(json);
    json_object_del(respelt, "rope_theta");
    json_object_set(respelt, "rope_theta", config_get(json, global_key));
    s->global_rope = rope_read(reader, respelt, config->max_positions, usual_theta, &dialect, &s->local_rope);
    json_object_update_new(json, json_build("{sO sf sf}", "rope_parameters", config_get(respelt, "rope_parameters"),
                                            global_key, s->global_rope.theta, local_key, s->local_rope.theta));
    json_decref(respelt);
    rope_check_width(reader, &s->global_rope, config->head_width);
    rope_check_width(reader, &s->local_rope, config->head_width);
}

static encoder_options read_layer(config_reader *reader, const model_architecture *config) {
    const json_t *json = config->json;
    const bool attention_bias = config_flag(reader, json, "attention_bias", false);
    const float attention_dropout = config_rate(reader, json, "attention_dropout", 0);
    const char *pooling = config_text(reader, json, "classifier_pooling", "cls");
    if (!text_equal(pooling, "cls") && !text_equal(pooling, "mean"))
        config_refuse(reader, "classifier_pooling", "\"%s\" is not supported; cls and mean are", pooling);
    return (encoder_options){
        .mlp_norm = "mlp_norm",
        .norm = {config_flag(reader, json, "norm_bias", false) ? NORM_LAYER : NORM_CENTRED,
                 (float)config_positive(reader, json, "norm_eps", 1e-5)},
        .norm_first = true,
        .attention = {.qkv = "attn.Wqkv",
                      .output = "attn.Wo",
                      .layout = encoder_attention_layout(config),
                      .qkv_bias = attention_bias,
                      .output_bias = attention_bias,
                      .dropout_name = "attn",
                      .dropout = attention_dropout,
                      .output_dropout = attention_dropout},
        .mlp = {.kind = mlp_read_kind(reader, json, "hidden_activation", "gelu", true),
                .up = "mlp.Wi",
                .down = "mlp.Wo",
                .hidden_width = config->mlp_width,
                .bias = config_flag(reader, json, "mlp_bias", false),
                .hidden_dropout = config_rate(reader, json, "mlp_dropout", 0)},
        .head_reads_first_token = text_equal(pooling, "cls"),
    };
}

static void read_random_weights(config_reader *reader, model_architecture *config, modernbert_shape *s) {
    static const char key[] = "initializer_cutoff_factor";
    s->deviation = config->init_deviation;
    config->init_deviation = 1; /* each tensor has its own gain */
    s->cutoff = (float)config_real(reader, config->json, key, config_is_null(config->json, key) ? 3 : 2);
    if (s->cutoff < 0.1F)
        config_refuse(reader, key, "must be at least 0.1");
}

static void *modernbert_read(config_reader *reader, model_architecture *config) {
    const json_t *json = config->json;
    read_sizes(reader, config);
    modernbert_shape *s = allocate(1, sizeof *s + (size_t)config->layers * sizeof *s->is_local);
    s->padding_id = encoder_read_padding_id(reader, config, 50283);
    s->embedding_dropout = config_rate(reader, json, "embedding_dropout", 0);
    s->layer = read_layer(reader, config);
    s->head = (encoder_head_options){.dense = "head.dense",
                                     .dense_bias = config_flag(reader, json, "classifier_bias", false),
                                     .activation = mlp_read_kind(reader, json, "classifier_activation", "gelu", false),
                                     .norm = "head.norm",
                                     .norm_options = s->layer.norm,
                                     .dropout = config_rate(reader, json, "classifier_dropout", 0),
                                     .output = "classifier"};
    read_windows(reader, config, s);
    read_rope(reader, config, s);
    read_random_weights(reader, config, s);
    config->is_encoder = true;
    config->base_prefix = "model.";
    config->unused_prefixes[0] = "decoder."; /* of the masked language model */
    config->head_module = "head";
    return s;
}

const model_family modernbert_family = {"modernbert", "ModernBertModel", "ModernBertForSequenceClassification",
                                        modernbert_read, modernbert_build};
