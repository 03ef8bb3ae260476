#include "models/layers/declare.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/hash.h"
#include "models/wrapped.h"

scope scope_new(model *self, const char *prefix_format, ...) {
    scope made = {self, .group = parameters_add_group(&self->parameters)};
    va_list arguments;
    va_start(arguments, prefix_format);
    vsnprintf(made.prefix, sizeof made.prefix, prefix_format, arguments);
    va_end(arguments);
    const file_path prefix = wrapped_name(self->architecture, made.prefix);
    CHECK(strlen(prefix.text) < sizeof made.prefix);
    memcpy(made.prefix, prefix.text, strlen(prefix.text) + 1);
    return made;
}

scope scope_within(const scope *in, const char *name) {
    scope made = *in;
    CHECK(snprintf(made.prefix, sizeof made.prefix, "%s%s.", in->prefix, name) < (int)sizeof made.prefix);
    return made;
}

static tensor_view *add_view(const scope *in, parameter *owner, int64_t rows, view_init init, const char *name,
                             const char *part) {
    return parameters_add_view(&in->model->parameters, owner, rows, init, "%s%s.%s", in->prefix, name, part);
}

void declare_linear(const scope *in, linear_layer *layer, linear_share share, int64_t inputs, bool bias,
                    const module *modules) {
    const parameter_store *store = &in->model->parameters;
    const bool by_outputs = share != SHARE_INPUTS && share != SHARE_NONE;
    const int64_t sections = share == SHARE_THIRDS ? 3 : share == SHARE_HALVES ? 2 : 1;
    CHECK(!(bias && layer->sections.rows[0]));
    const parameter_split split = {by_outputs == layer->transposed ? SPLIT_COLUMNS : SPLIT_ROWS, sections};
    layer->weight = parameters_add_split(store, in->group, layer->transposed ? modules->outputs : inputs,
                                         share == SHARE_NONE ? (parameter_split){.axis = SPLIT_NONE} : split);
    layer->bias = bias ? parameters_add_split(store, in->group, 0,
                                              (parameter_split){by_outputs ? SPLIT_ROWS : SPLIT_NONE, sections})
                       : NULL;
    for (; modules->name; modules++) {
        tensor_view *weight = add_view(in, layer->weight, layer->transposed ? inputs : modules->outputs, INIT_NORMAL,
                                       modules->name, "weight");
        if (weight->first_row == 0)
            parameters_cut_view(store, weight, layer->sections);
        weight->inputs_first = layer->transposed;
        weight->gain = modules->gain != 0 ? modules->gain : 1;
        PUSH(&in->model->modules,
             (linear_module){text_format("%s%s", in->prefix, modules->name), layer, weight->first_row, modules->outputs,
                             .block = in->model->blocks.count});
        if (bias)
            add_view(in, layer->bias, modules->outputs, INIT_ZEROS, modules->name, "bias");
    }
}

static tensor_view *last_view(const model *self) {
    return &self->parameters.views.items[self->parameters.views.count - 1];
}

parameter *declare_table(const scope *in, const char *name, int64_t rows) {
    parameter *table = parameters_add(in->group, in->model->architecture->width);
    table->role = ROLE_EMBEDDING;
    add_view(in, table, rows, INIT_NORMAL, name, "weight");
    return table;
}

parameter *declare_taps(const scope *in, const char *name, int64_t channels, int64_t taps, row_sections sections) {
    const parameter_store *store = &in->model->parameters;
    parameter *weight = parameters_add_split(store, in->group, taps, (parameter_split){SPLIT_ROWS, 1});
    tensor_view *view = add_view(in, weight, channels, INIT_NORMAL, name, "weight");
    view->slabs = channels;
    parameters_cut_view(store, view, sections);
    return weight;
}

static parameter *add_vector(const scope *in, const char *name, int64_t size, view_init init, parameter_split split) {
    parameter_store *store = &in->model->parameters;
    parameter *vector = parameters_add_split(store, in->group, 0, split);
    parameters_add_view(store, vector, size, init, "%s%s", in->prefix, name);
    return vector;
}

parameter *declare_vector(const scope *in, const char *name, int64_t size, view_init init) {
    return add_vector(in, name, size, init, (parameter_split){.axis = SPLIT_NONE});
}

parameter *declare_split_vector(const scope *in, const char *name, int64_t size, view_init init) {
    return add_vector(in, name, size, init, (parameter_split){SPLIT_ROWS, 1});
}

parameter *declare_token_table(const scope *in, const char *name, int64_t tokens, int64_t width, int32_t padding_id) {
    parameter *table = parameters_add_split(&in->model->parameters, in->group, width, (parameter_split){SPLIT_ROWS, 1});
    table->role = ROLE_EMBEDDING;
    add_view(in, table, tokens, INIT_NORMAL, name, "weight")->zeroed_row = padding_id;
    return table;
}

static parameter *declare_vocabulary(const scope *in, const char *name, int32_t padding_id) {
    const model_architecture *config = in->model->architecture;
    return declare_token_table(in, name, config->vocabulary, config->width, padding_id);
}

dropout_site declare_dropout(const scope *in, const char *name, float rate) {
    return (dropout_site){rate, .site = (uint32_t)hash_text(hash_text(0, in->prefix), name)};
}

carried_slot declare_carried(model *self, const char *what) {
    CHECK(self->carried.count < MOST_CARRIED);
    PUSH(&self->carried, what);
    return (carried_slot)self->carried.count;
}

void declare_unused(const scope *in, const char *name) {
    PUSH(&in->model->unused_names, text_format("%s%s.weight", in->prefix, name));
    PUSH(&in->model->unused_names, text_format("%s%s.bias", in->prefix, name));
}

typedef struct {
    const embedding_layer *layer;
    float scale;
} embedding_weights;

static tensor *scale_rows(tape *t, tensor *rows, float scale) {
    dtype_round(t->device->settings.precision.matrices, &scale, 1);
    return scale == 1 ? rows : op_scale(t, consume(rows), scale);
}

tensor *embed_scaled(tape *t, const parameter *table, int32_t padding_id, float scale) {
    return scale_rows(t, op_embed(t, table, padding_id), scale);
}

static tensor *embedding_forward(tape *t, const void *weights, tensor *x) {
    const embedding_weights *w = weights;
    (void)x;
    return scale_rows(t, op_embed_adapted(t, w->layer), w->scale);
}

parameter *declare_scaled_embedding(model *self, const char *name, int32_t padding_id, float scale) {
    const scope in = scope_new(self, "%s", self->architecture->base_prefix);
    parameter *table = declare_vocabulary(&in, name, padding_id);
    self->embedding = (embedding_layer){{table, .transposed = true}, .padding_id = padding_id};
    self->tables[TABLE_EMBEDDING] = (linear_module){text_format("%s%s", in.prefix, name), &self->embedding.table,
                                                    .outputs = table->columns, .block = self->blocks.count};
    embedding_weights *w = NEW(embedding_weights);
    *w = (embedding_weights){&self->embedding, scale};
    PUSH(&self->blocks, (block){embedding_forward, w, .groups = {in.group}, .only_looks_up = true});
    return table;
}

parameter *declare_embedding(model *self, const char *name, int32_t padding_id) {
    return declare_scaled_embedding(self, name, padding_id, 1);
}

static tensor *input_scale_forward(tape *t, const void *weights, tensor *x) {
    return op_scale(t, consume(x), *(const float *)weights);
}

void declare_input_scale(model *self, float factor) {
    float *kept = NEW(float);
    *kept = factor;
    PUSH(&self->blocks, (block){.forward = input_scale_forward, .weights = kept});
}

static tensor *final_norm_forward(tape *t, const void *weights, tensor *x) {
    return op_norm(t, x, weights);
}

void declare_head(const scope *in, norm_layer norm, parameter *embedding) {
    model *self = in->model;
    parameter *weight = embedding;
    if (self->tuning.classes) { /* in a group of its own, since it trains beside an adapter */
        const scope own = scope_new(self, "%s", "");
        weight = declare_table(&own, "score", model_outputs(self));
        last_view(self)->of_classifier = true;
    } else if (!architecture_ties_head(self->architecture)) {
        weight = declare_vocabulary(&(scope){self, in->group, ""}, "lm_head", -1);
    }
    if (weight != embedding)
        weight->role = ROLE_HEAD;
    self->output = (output_layer){.weight = weight};
    if (!self->tuning.classes) {
        self->head = (linear_layer){weight, .on_targets = true};
        self->tables[TABLE_HEAD] = (linear_module){text_copy("lm_head"), &self->head, .outputs = weight->whole_rows,
                                                   .block = self->blocks.count};
    }
    norm_layer *final_norm = NEW(norm_layer);
    *final_norm = norm;
    PUSH(&self->blocks, (block){final_norm_forward, final_norm,
                                .groups = {in->group, weight->group == in->group ? NULL : weight->group}});
}

void declare_logits(model *self, logit_options logits) {
    if (!self->tuning.classes)
        self->output.logits = logits;
}
