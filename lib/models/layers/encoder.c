#include "models/layers/encoder.h"

typedef struct {
    norm_layer attention_norm, mlp_norm;
    attention_layer attention;
    mlp_layer mlp;
    bool on_targets;
} encoder_layer;

static tensor *attend(tape *t, const encoder_layer *w, tensor *x, tensor *residual) {
    return attention_apply(t, &w->attention, x, w->on_targets ? consume(op_pick_targets(t, residual)) : residual);
}

static tensor *finish(tape *t, const encoder_layer *w, tensor *x) {
    return w->on_targets ? op_place_targets(t, consume(x)) : x;
}

static tensor *forward_norm_last(tape *t, const void *weights, tensor *x) {
    const encoder_layer *w = weights;
    x = op_norm(t, consume(attend(t, w, x, x)), &w->attention_norm);
    return finish(t, w, op_norm(t, consume(mlp_apply(t, &w->mlp, x, x)), &w->mlp_norm));
}

static tensor *forward_norm_first(tape *t, const void *weights, tensor *x) {
    const encoder_layer *w = weights;
    x = attend(t, w, w->attention_norm.weight ? consume(op_norm(t, x, &w->attention_norm)) : x, x);
    return finish(t, w, mlp_apply(t, &w->mlp, consume(op_norm(t, x, &w->mlp_norm)), x));
}

void encoder_declare(model *self, const char *stack, int64_t index, const encoder_options *options) {
    const model_architecture *config = self->architecture;
    const scope in = scope_new(self, "%s.%" PRId64 ".", stack, index);
    CHECK(options->attention.layout.bidirectional && (options->attention_norm || options->norm_first));
    encoder_layer *w = NEW(encoder_layer);
    attention_declare(&in, &w->attention, &options->attention);
    if (options->attention_norm)
        w->attention_norm = norm_declare(&in, options->attention_norm, config->width, options->norm);
    mlp_declare(&in, &w->mlp, &options->mlp);
    w->mlp_norm = norm_declare(&in, options->mlp_norm, config->width, options->norm);
    /* A block server is not told where the targets are. */
    w->on_targets = options->head_reads_first_token && index == config->layers - 1 && !self->layout.served.end;
    w->attention.output.on_targets = w->mlp.up.on_targets = w->mlp.down.on_targets = w->on_targets;
    if (index == 0)
        self->first_layer = self->blocks.count;
    PUSH(&self->blocks, (block){options->norm_first ? forward_norm_first : forward_norm_last, w, .groups = {in.group}});
}

static tensor *final_norm_forward(tape *t, const void *weights, tensor *x) {
    return op_norm(t, x, weights);
}

void encoder_declare_final_norm(model *self, const char *name, norm_options options) {
    const scope in = scope_new(self, "%s", "");
    norm_layer *norm = NEW(norm_layer);
    *norm = norm_declare(&in, name, self->architecture->width, options);
    PUSH(&self->blocks, (block){final_norm_forward, norm, .groups = {in.group}});
}

attention_layout encoder_attention_layout(const model_architecture *config) {
    return (attention_layout){.heads = config->heads,
                              .kv_heads = config->heads,
                              .head_width = config->head_width,
                              .scale = 1 / sqrtf((float)config->head_width),
                              .bidirectional = true};
}

int32_t encoder_read_padding_id(config_reader *reader, const model_architecture *config, int32_t fallback) {
    const json_t *given = json_object_get(config->json, "pad_token_id");
    const int64_t id = given ? json_integer_value(given) : fallback;
    if (!given) /* so that an export names no other */
        json_object_set_new(config->json, "pad_token_id", json_integer(fallback));
    if (json_is_null(given))
        return -1;
    if ((!given || json_is_integer(given)) && id >= -config->vocabulary && id < config->vocabulary)
        return (int32_t)(id < 0 ? id + config->vocabulary : id);
    config_refuse(reader, "pad_token_id", "must be an id in the vocabulary of %" PRId64, config->vocabulary);
    return -1;
}
