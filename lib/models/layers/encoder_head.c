#include "models/layers/encoder_head.h"

typedef struct {
    dropout_site input_dropout, dropout;
    linear_layer dense;
    gate_kind activation;
    norm_layer norm;
} head_weights;

static tensor *head_forward(tape *t, const void *weights, tensor *x) {
    const head_weights *w = weights;
    CHECK(t->rows->capacity.for_encoder || t->rows->capacity.image_size);
    x = op_dropout(t, consume(op_pick_targets(t, x)), w->input_dropout, NULL);
    if (w->dense.weight)
        x = op_gate(t, consume(op_linear(t, consume(x), &w->dense, NULL)), w->activation);
    if (w->norm.weight)
        x = op_norm(t, consume(x), &w->norm);
    return op_place_targets(t, consume(op_dropout(t, consume(x), w->dropout, NULL)));
}

static void mark_views_from(model *self, size_t first) {
    for (size_t i = first; i < self->parameters.views.count; i++)
        self->parameters.views.items[i].of_classifier = true;
}

static parameter_group *declare_dense(model *self, head_weights *w, const encoder_head_options *options) {
    const int64_t width = self->architecture->width;
    const size_t first_view = self->parameters.views.count;
    const scope in = scope_new(self, "%s", "");
    declare_linear(&in, &w->dense, SHARE_NONE, width, options->dense_bias, MODULES({options->dense, width, 0}));
    w->dense.on_targets = true;
    w->activation = options->activation;
    if (options->norm)
        w->norm = norm_declare(&in, options->norm, width, options->norm_options);
    if (adapter_saves_module(&self->tuning.adapter, options->dense)) {
        mark_views_from(self, first_view);
        free(self->modules.items[--self->modules.count].name); /* it trains whole, so LoRA must not reach it */
    }
    return in.group;
}

static dropout_site dropout_on_targets(const scope *in, const char *name, float rate) {
    dropout_site site = declare_dropout(in, name, rate);
    site.on_targets = true;
    return site;
}

void encoder_head_declare(model *self, const encoder_head_options *options) {
    head_weights *w = NEW(head_weights);
    parameter_group *dense_group = options->dense ? declare_dense(self, w, options) : NULL;
    const scope whole = scope_new(self, "%s", ""), in = scope_within(&whole, options->output);
    const size_t first_view = self->parameters.views.count;
    const int64_t classes = self->tuning.classes ? model_outputs(self) : 2; /* a plan may come before the classes */
    parameter *weight = declare_table(&whole, options->output, classes);
    weight->role = ROLE_HEAD;
    self->output = (output_layer){.weight = weight, .bias = declare_vector(&in, "bias", classes, INIT_ZEROS)};
    mark_views_from(self, first_view);
    w->input_dropout = dropout_on_targets(&in, "input_dropout", options->input_dropout);
    w->dropout = dropout_on_targets(&in, "dropout", options->dropout);
    PUSH(&self->blocks, (block){head_forward, w, .groups = {in.group, dense_group}});
}
