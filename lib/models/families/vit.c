/* The vision transformer: an image is a class token and a token for each patch, and the head reads the class token. */
#include "models/families/families.h"
#include "models/layers/encoder.h"
#include "models/layers/encoder_head.h"
#include "nn/ops/image.h"
#include "wire/batch.h"

typedef struct {
    patch_layer patches;
    parameter *positions;
    dropout_site dropout;
} embedding_weights;

static tensor *embedding_forward(tape *t, const void *weights, tensor *x) {
    const embedding_weights *w = weights;
    x = op_add_rows(t, consume(op_embed_patches(t, &w->patches)), w->positions, 0, &t->rows->positions);
    return op_dropout(t, consume(x), w->dropout, NULL);
}

/* The rest is the config, and the table from the files' tensors to these weights. */

typedef struct {
    encoder_options layer;
    int64_t patch_size;
} vit_shape;

/* Rows that the files hold as [1, rows, width]. */
static parameter *declare_tokens(const scope *in, const char *name, int64_t rows) {
    parameter *table = parameters_add(in->group, in->model->architecture->width);
    table->role = ROLE_EMBEDDING;
    parameters_add_view(&in->model->parameters, table, rows, INIT_NORMAL, "%s%s", in->prefix, name)->slabs = 1;
    return table;
}

static void declare_embeddings(model *self) {
    const model_architecture *config = self->architecture;
    const vit_shape *s = config->shape;
    const scope in = scope_new(self, "vit.embeddings.");
    embedding_weights *w = NEW(embedding_weights);
    w->patches = (patch_layer){&self->tuning.pixels, config->image_size, .patch_size = s->patch_size};
    linear_layer *projection = &w->patches.projection; /* a convolution to peft, so no module for LoRA */
    projection->weight = parameters_add(in.group, config->channels * s->patch_size * s->patch_size);
    parameters_add_view(&self->parameters, projection->weight, config->width, INIT_NORMAL,
                        "%spatch_embeddings.projection.weight", in.prefix)
        ->kernel = s->patch_size;
    projection->bias = declare_vector(&in, "patch_embeddings.projection.bias", config->width, INIT_ZEROS);
    w->patches.class_token = declare_tokens(&in, "cls_token", 1);
    w->positions = declare_tokens(&in, "position_embeddings", config->max_positions);
    w->dropout = declare_dropout(&in, "dropout", s->layer.mlp.output_dropout);
    PUSH(&self->blocks, (block){embedding_forward, w, .groups = {in.group}});
}

/* Modules, and so adapters, have the names that transformers 5 has in memory. It reads and saves a whole model under
 * the older ones. */
static void name_view_as_on_disk(tensor_view *view) {
    static const struct {
        const char *in_memory, *on_disk;
    } spellings[] = {{"vit.layers.", "vit.encoder.layer."},
                     {"q_proj", "attention.query"},
                     {"k_proj", "attention.key"},
                     {"v_proj", "attention.value"},
                     {"o_proj", "output.dense"},
                     {"mlp.fc1", "intermediate.dense"},
                     {"mlp.fc2", "output.dense"}};
    for (size_t i = 0; i < COUNT(spellings); i++) {
        const char *found = strstr(view->base_name, spellings[i].in_memory);
        if (!found)
            continue;
        if (!view->memory_name)
            view->memory_name = text_copy(view->base_name);
        free(view->name);
        view->name = text_format("%.*s%s%s", (int)(found - view->base_name), view->base_name, spellings[i].on_disk,
                                 found + strlen(spellings[i].in_memory));
        free(view->base_name);
        view->base_name = text_copy(view->name);
    }
}

static void vit_build(model *self, int64_t positions) {
    const vit_shape *s = self->architecture->shape;
    (void)positions;
    declare_embeddings(self);
    for (int64_t index = 0; index < self->architecture->layers; index++)
        encoder_declare(self, "vit.layers", index, &s->layer);
    encoder_declare_final_norm(self, "vit.layernorm", s->layer.norm);
    encoder_head_declare(self, &(encoder_head_options){.output = "classifier"});
    EACH (view, &self->parameters.views)
        name_view_as_on_disk(view);
}

/* A number, or the same number twice. */
static int64_t read_side(config_reader *reader, const json_t *json, const char *key, int64_t fallback, int64_t most) {
    const json_t *pair = config_get(json, key);
    if (!json_is_array(pair))
        return config_bounded(reader, json, key, fallback, most);
    const int64_t side = json_integer_value(json_array_get(pair, 0));
    if (json_array_size(pair) == 2 && side == json_integer_value(json_array_get(pair, 1)) && side >= 1 && side <= most)
        return side;
    config_refuse(reader, key, "must be a square's, with a side from 1 to %" PRId64, most);
    return 1;
}

static encoder_options read_layer(config_reader *reader, const model_architecture *config) {
    const json_t *json = config->json;
    const float dropout = config_rate(reader, json, "hidden_dropout_prob", 0);
    return (encoder_options){
        .attention_norm = "layernorm_before",
        .mlp_norm = "layernorm_after",
        .norm = {NORM_LAYER, (float)config_positive(reader, json, "layer_norm_eps", 1e-12)},
        .norm_first = true,
        .head_reads_first_token = true,
        .attention = {.query = "attention.q_proj",
                      .key = "attention.k_proj",
                      .value = "attention.v_proj",
                      .output = "attention.o_proj",
                      .layout = encoder_attention_layout(config),
                      .qkv_bias = config_flag(reader, json, "qkv_bias", true),
                      .output_bias = true,
                      .dropout_name = "attention",
                      .dropout = config_rate(reader, json, "attention_probs_dropout_prob", 0),
                      .output_dropout = dropout},
        .mlp = {.kind = mlp_read_kind(reader, json, "hidden_act", "gelu", false),
                .up = "mlp.fc1",
                .down = "mlp.fc2",
                .hidden_width = config->mlp_width,
                .bias = true,
                .output_dropout = dropout},
    };
}

static void read_sizes(config_reader *reader, model_architecture *config) {
    const json_t *json = config->json;
    config->width = config_bounded(reader, json, "hidden_size", 768, MOST_WIDTH);
    config->layers = config_bounded(reader, json, "num_hidden_layers", 12, MOST_LAYERS);
    config->heads = config->kv_heads = config_bounded(reader, json, "num_attention_heads", 12, MOST_HEADS);
    if (config->width < config->heads && !config_get(json, "head_dim"))
        config_refuse(reader, "num_attention_heads", "is more than the width of %" PRId64, config->width);
    config->head_width =
        config_bounded(reader, json, "head_dim", MAX(config->width / config->heads, 1), MOST_WIDTH / config->heads);
    config->mlp_width = config_bounded(reader, json, "intermediate_size", 3072, 4 * MOST_WIDTH);
    config->channels = config_size(reader, json, "num_channels", PIXEL_CHANNELS);
    if (config->channels != 1 && config->channels != PIXEL_CHANNELS) {
        config_refuse(reader, "num_channels", "must be 3 (RGB) or 1 (grey)");
        config->channels = PIXEL_CHANNELS;
    }
    config->image_size = read_side(reader, json, "image_size", 224, LARGEST_IMAGE_SIZE);
}

static void *vit_read(config_reader *reader, model_architecture *config) {
    enum { LARGEST_PATCH = 512 };
    read_sizes(reader, config);
    vit_shape *s = NEW(vit_shape);
    s->layer = read_layer(reader, config);
    s->patch_size = read_side(reader, config->json, "patch_size", 16, LARGEST_PATCH);
    const int64_t across = config->image_size / s->patch_size;
    if (across == 0 || across * across >= MOST_POSITIONS)
        config_refuse(reader, "patch_size", "must cut an image_size of %" PRId64 " into 1 to %d patches",
                      config->image_size, MOST_POSITIONS - 1);
    config->max_positions = 1 + across * across;
    config->input = INPUT_PIXELS;
    config->image_processor = "ViTImageProcessor";
    config->base_prefix = "vit.";
    config->unused_prefixes[0] = "pooler."; /* of a model without a head */
    config->buffer_suffixes[0] = "embeddings.mask_token";
    return s;
}

const model_family vit_family = {"vit", "ViTForImageClassification", "ViTForImageClassification", vit_read, vit_build};
