/* BERT and the encoders that follow it: learned positions, a norm after each residual, and a head on the first token.
 * DistilBERT has other names and no token types. RoBERTa counts its positions from the padding id on. */
#include "base/text.h"
#include "formats/published/buffers.h"
#include "models/families/families.h"
#include "models/layers/encoder.h"
#include "models/layers/encoder_head.h"

typedef struct {
    const char *stack; /* the layers' names, after the base prefix */
    int32_t padding_id;
    float embedding_dropout;
    bool starts_from_sinusoids; /* the positions' random weights */
    encoder_options layer;
    encoder_head_options head;
} bert_shape;

/* A block of its own, since a tuned prompt comes between the words' embedding and these. */
typedef struct {
    parameter *positions, *token_types;
    int32_t padding_position; /* or -1 */
    norm_layer norm;
    dropout_site dropout;
} embedding_weights;

static tensor *embeddings_forward(tape *t, const void *weights, tensor *x) {
    const embedding_weights *w = weights;
    CHECK(t->rows->capacity.for_encoder);
    if (w->token_types)
        x = op_add_embedding(t, consume(x), w->token_types, &t->rows->token_types, -1);
    x = op_add_embedding(t, consume(x), w->positions, &t->rows->positions, w->padding_position);
    return op_dropout(t, consume(op_norm(t, consume(x), &w->norm)), w->dropout, NULL);
}

static void declare_embeddings(model *self, const bert_shape *s) {
    const model_architecture *config = self->architecture;
    declare_embedding(self, "embeddings.word_embeddings", s->padding_id);
    const scope in = scope_new(self, "%sembeddings.", config->base_prefix);
    embedding_weights *w = NEW(embedding_weights);
    w->positions = declare_table(&in, "position_embeddings", config->first_position + config->max_positions);
    tensor_view *positions = &self->parameters.views.items[self->parameters.views.count - 1];
    positions->zeroed_row = w->padding_position = config->first_position - 1;
    positions->init = s->starts_from_sinusoids ? INIT_SINUSOIDS : INIT_NORMAL;
    if (config->token_types)
        w->token_types = declare_table(&in, "token_type_embeddings", config->token_types);
    w->norm = norm_declare(&in, "LayerNorm", config->width, s->layer.norm);
    w->dropout = declare_dropout(&in, "dropout", s->embedding_dropout);
    PUSH(&self->blocks, (block){embeddings_forward, w, .groups = {in.group}});
}

static void bert_build(model *self, int64_t positions) {
    const model_architecture *config = self->architecture;
    const bert_shape *s = config->shape;
    (void)positions;
    declare_embeddings(self, s);
    for (int64_t index = 0; index < config->layers; index++)
        encoder_declare(self, path_format("%s%s", config->base_prefix, s->stack).text, index, &s->layer);
    encoder_head_declare(self, &s->head);
}

static void refuse_unbuilt(config_reader *reader, const json_t *json) {
    if (config_flag(reader, json, "is_decoder", false))
        config_refuse(reader, "is_decoder", "is not supported: this family is built as an encoder, which classifies");
    if (config_flag(reader, json, "add_cross_attention", false))
        config_refuse(reader, "add_cross_attention", "is not supported");
    const char *positions = config_text(reader, json, "position_embedding_type", "absolute");
    if (!text_equal(positions, "absolute"))
        config_refuse(reader, "position_embedding_type", "\"%s\" is not supported; absolute positions are", positions);
}

/* Completes an architecture whose sizes are read. The result lacks the names, the activation and the dropout rates. */
static bert_shape *read_common(config_reader *reader, model_architecture *config, const char *heads_key,
                               int32_t padding_id) {
    refuse_unbuilt(reader, config->json);
    if (config->width % config->heads)
        config_refuse(reader, heads_key, "%" PRId64 " does not divide the width of %" PRId64, config->heads,
                      config->width);
    config->kv_heads = config->heads;
    config->head_width = config->width / config->heads;
    config->max_positions = config_bounded(reader, config->json, "max_position_embeddings", 512, MOST_POSITIONS);
    config->is_encoder = config->learns_positions = true;
    _Static_assert(sizeof encoder_buffers <= sizeof config->buffer_suffixes, "an architecture has room for each");
    memcpy(config->buffer_suffixes, encoder_buffers, sizeof encoder_buffers);
    bert_shape *s = NEW(bert_shape);
    s->padding_id = encoder_read_padding_id(reader, config, padding_id);
    s->layer = (encoder_options){
        .norm = {NORM_LAYER, 1e-12F},
        .attention = {.layout = encoder_attention_layout(config),
                      .qkv_bias = true,
                      .output_bias = true,
                      .dropout_name = "attention.dropout"},
        .mlp = {.hidden_width = config->mlp_width, .bias = true},
        .head_reads_first_token = true,
    };
    s->head = (encoder_head_options){.dense_bias = true, .activation = GATE_TANH, .output = "classifier"};
    return s;
}

static bert_shape *read_bert_keys(config_reader *reader, model_architecture *config, int64_t vocabulary,
                                  int32_t padding_id) {
    const json_t *json = config->json;
    config->vocabulary = config_size(reader, json, "vocab_size", vocabulary);
    config->width = config_bounded(reader, json, "hidden_size", 768, MOST_WIDTH);
    config->layers = config_bounded(reader, json, "num_hidden_layers", 12, MOST_LAYERS);
    config->heads = config_bounded(reader, json, "num_attention_heads", 12, MOST_HEADS);
    config->mlp_width = config_bounded(reader, json, "intermediate_size", 3072, 4 * (int64_t)MOST_WIDTH);
    config->token_types = config_bounded(reader, json, "type_vocab_size", 2, MOST_LABELS);
    bert_shape *s = read_common(reader, config, "num_attention_heads", padding_id);
    encoder_options *layer = &s->layer;
    s->stack = "encoder.layer";
    layer->attention.query = "attention.self.query";
    layer->attention.key = "attention.self.key";
    layer->attention.value = "attention.self.value";
    layer->attention.output = "attention.output.dense";
    layer->attention_norm = "attention.output.LayerNorm";
    layer->mlp.up = "intermediate.dense";
    layer->mlp.down = "output.dense";
    layer->mlp_norm = "output.LayerNorm";
    layer->mlp.kind = mlp_read_kind(reader, json, "hidden_act", "gelu", false);
    layer->norm.epsilon = (float)config_real(reader, json, "layer_norm_eps", 1e-12);
    layer->attention.dropout = config_rate(reader, json, "attention_probs_dropout_prob", 0.1);
    s->embedding_dropout = config_rate(reader, json, "hidden_dropout_prob", 0.1);
    layer->attention.output_dropout = layer->mlp.output_dropout = s->embedding_dropout;
    s->head.dropout = config_rate(reader, json, "classifier_dropout", s->embedding_dropout);
    return s;
}

static void *bert_read(config_reader *reader, model_architecture *config) {
    bert_shape *s = read_bert_keys(reader, config, 30522, 0);
    config->base_prefix = "bert.";
    config->unused_prefixes[0] = "cls.";
    config->head_module = "pooler";
    s->head.dense = "bert.pooler.dense";
    return s;
}

static bert_shape *read_roberta_keys(config_reader *reader, model_architecture *config, int64_t vocabulary) {
    bert_shape *s = read_bert_keys(reader, config, vocabulary, 1);
    config->base_prefix = "roberta.";
    config->unused_prefixes[0] = "lm_head.";
    config->unused_prefixes[1] = "roberta.pooler.";
    config->unused_prefixes[2] = "pooler.";
    if (s->padding_id < 0 || json_get_integer(config->json, "pad_token_id", 1) < 0 ||
        s->padding_id + 1 >= config->max_positions)
        config_refuse(
            reader, "pad_token_id",
            "must be an id that leaves room in max_position_embeddings, since the positions count on from it");
    else
        config->first_position = s->padding_id + 1;
    config->max_positions -= config->first_position;
    s->head.input_dropout = s->head.dropout;
    s->head.dense = "classifier.dense";
    s->head.output = "classifier.out_proj";
    return s;
}

static void *roberta_read(config_reader *reader, model_architecture *config) {
    return read_roberta_keys(reader, config, 50265);
}

static void *xlm_roberta_read(config_reader *reader, model_architecture *config) {
    return read_roberta_keys(reader, config, 30522);
}

/* transformers also takes BERT's key for the size, and lets it win. */
static int64_t read_aliased(config_reader *reader, const json_t *json, const char *key, const char *alias,
                            int64_t fallback, int64_t most) {
    return config_bounded(reader, json, config_get(json, alias) ? alias : key, fallback, most);
}

static void *distilbert_read(config_reader *reader, model_architecture *config) {
    const json_t *json = config->json;
    config->vocabulary = config_size(reader, json, "vocab_size", 30522);
    config->width = read_aliased(reader, json, "dim", "hidden_size", 768, MOST_WIDTH);
    config->layers = read_aliased(reader, json, "n_layers", "num_hidden_layers", 6, MOST_LAYERS);
    config->heads = read_aliased(reader, json, "n_heads", "num_attention_heads", 12, MOST_HEADS);
    config->mlp_width = config_bounded(reader, json, "hidden_dim", 3072, 4 * (int64_t)MOST_WIDTH);
    config->base_prefix = "distilbert.";
    config->unused_prefixes[0] = "vocab_";
    config->head_module = "pre_classifier";
    bert_shape *s = read_common(reader, config, "n_heads", 0);
    encoder_options *layer = &s->layer;
    s->stack = "transformer.layer";
    layer->attention.query = "attention.q_lin";
    layer->attention.key = "attention.k_lin";
    layer->attention.value = "attention.v_lin";
    layer->attention.output = "attention.out_lin";
    layer->attention_norm = "sa_layer_norm";
    layer->mlp.up = "ffn.lin1";
    layer->mlp.down = "ffn.lin2";
    layer->mlp_norm = "output_layer_norm";
    layer->mlp.kind = mlp_read_kind(reader, json, "activation", "gelu", false);
    layer->attention.dropout = config_rate(reader, json, "attention_dropout", 0.1);
    s->embedding_dropout = layer->mlp.output_dropout = config_rate(reader, json, "dropout", 0.1);
    s->starts_from_sinusoids = config_flag(reader, json, "sinusoidal_pos_embds", false);
    s->head.dense = "pre_classifier";
    s->head.activation = GATE_RELU;
    s->head.dropout = config_rate(reader, json, "seq_classif_dropout", 0.2);
    return s;
}

const model_family bert_family = {"bert", "BertModel", "BertForSequenceClassification", bert_read, bert_build};
const model_family distilbert_family = {"distilbert", "DistilBertModel", "DistilBertForSequenceClassification",
                                        distilbert_read, bert_build};
const model_family roberta_family = {"roberta", "RobertaModel", "RobertaForSequenceClassification", roberta_read,
                                     bert_build};
const model_family xlm_roberta_family = {"xlm-roberta", "XLMRobertaModel", "XLMRobertaForSequenceClassification",
                                         xlm_roberta_read, bert_build};
